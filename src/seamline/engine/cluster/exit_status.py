"""Finds out whether the program on host 0 succeeds or fails, so that the other hosts can exit in the same way.

That program is either a user's `Script` or a `seamline` `Command`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from seamline.errors import EngineError, InputError


class Script:
    """The program that starts an engine. This holds no exception, whose frames would keep the engine alive."""

    def __init__(self) -> None:
        self._error_at_start = _identity(sys.exception())

    def failure(self) -> Exception | None:
        """Why the program shuts its engine down now, if that is a failure."""
        error = self._current_error()
        if error is None or isinstance(error, GeneratorExit):
            return None
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        if isinstance(error, InputError):
            return InputError(str(error))
        return EngineError(f"It was ended by {error!r}.")

    def _current_error(self) -> BaseException | None:
        # In `__exit__` or a `finally` block it is the exception being handled, unless the engine was started within
        # that same handler.
        error = sys.exception()
        if error is not None and _identity(error) != self._error_at_start:
            return error
        # At the interpreter's exit it is the exception that nothing caught. Python keeps no record of a `SystemExit` by
        # then, so `HostGroup.end` waits for the exit status.
        main_thread_ended = not threading.main_thread().is_alive()
        is_interactive = hasattr(sys, "ps1")
        if main_thread_ended and not is_interactive:
            return getattr(sys, "last_value", None)
        return None


def _identity(error: BaseException | None) -> tuple[int, str]:
    """Tells one exception from another without holding a reference. An id alone may be reused."""
    return id(error), repr(error)


def is_exiting() -> bool:
    """Whether all of the program's own threads have ended, so that only its exit handlers are left."""
    return not any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())


@dataclass
class Command:
    """A `seamline` command. Unlike a script, it can tell the other hosts its exit status, and may drain."""

    drains: bool = False  # whether it ends by itself once `stop_asked` is set
    stop_asked: threading.Event = field(default_factory=threading.Event)  # another host got SIGTERM or SIGINT
    status: int = 0
    on_exit: list[Callable[[BaseException | None], None]] = field(default_factory=list)  # called with any failure


current_command: ContextVar[Command | None] = ContextVar("current_command", default=None)


@contextmanager
def as_command() -> Iterator[Command]:
    """The other hosts of an engine that shuts down within this block stay until the block ends."""
    command = Command()
    token = current_command.set(command)
    failure: BaseException | None = None
    try:
        yield command
        if command.status:
            failure = SystemExit(command.status)
    except BaseException as error:
        failure = error
        raise
    finally:
        current_command.reset(token)
        for callback in command.on_exit:
            callback(failure)
