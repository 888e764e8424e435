"""How host 0's program ends, as far as an engine can see it. The other hosts end in the same way."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from seamline.errors import EngineError, InputError


class Script:
    """The program that is starting an engine. This keeps no exception, whose frames would keep the engine alive."""

    def __init__(self) -> None:
        self._handled_at_start = _identity(sys.exception())

    def failure(self) -> Exception | None:
        """Why the program shuts its engine down now, if that is a failure.

        In `__exit__` and in a `finally` block it is the exception being handled, unless the engine was started in that
        same handler. At the interpreter's exit it is the one that nothing caught; of a `SystemExit`, Python keeps no
        record by then, and `HostGroup.end` waits for the exit status.
        """
        error = sys.exception()
        if _identity(error) == self._handled_at_start:
            error = None
        exiting, interactive = not threading.main_thread().is_alive(), hasattr(sys, "ps1")
        if error is None and exiting and not interactive:
            error = getattr(sys, "last_value", None)
        if error is None or isinstance(error, GeneratorExit):
            return None
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        return InputError(str(error)) if isinstance(error, InputError) else EngineError(f"It was ended by {error!r}.")


def is_exiting() -> bool:
    """Whether all of the program's own threads have ended, so that only its exit handlers are left."""
    return not any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())


def _identity(error: BaseException | None) -> tuple[int, str]:
    return id(error), repr(error)


@dataclass
class Command:
    """A `seamline` command. Unlike a script, it can tell the other hosts its exit status, and may drain."""

    drains: bool = False  # whether it ends by itself once `stop_asked` is set
    stop_asked: threading.Event = field(default_factory=threading.Event)  # another host got SIGTERM or SIGINT
    status: int = 0
    on_exit: list[Callable[[BaseException | None], None]] = field(default_factory=list)  # each is told the outcome


current_command: ContextVar[Command | None] = ContextVar("current_command", default=None)


@contextmanager
def as_command() -> Iterator[Command]:
    """The other hosts of an engine that shuts down within this block stay until the block ends."""
    token = current_command.set(command := Command())
    failure: BaseException | None = None
    try:
        yield command
        failure = SystemExit(command.status) if command.status else None
    except BaseException as error:
        failure = error
        raise
    finally:
        current_command.reset(token)
        for farewell in command.on_exit:
            farewell(failure)
