"""What child processes must not take over from an engine's process: its signals, and after a fork its engines."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A launcher such as torchrun passes on a signal that its child may have got too. A repeat this soon does not count.
REPEAT_SECONDS = 0.2

_FIRST_PID = os.getpid()
_disowned_after_fork: WeakKeyDictionary[Any, Callable[[Any], None] | None] = WeakKeyDictionary()


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process that is started within this block never gets SIGTERM or SIGINT, and neither do its children.

    systemd and Slurm signal every process of a service at once. The front process then drains its requests, for which
    it needs its ranks and helpers. They inherit this thread's signal mask, so they are safe from their first
    instruction. Each must end by itself when its work is done or its parent is gone.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def disown_after_fork(owner: T, release: Callable[[T], None] | None = None) -> None:
    """A forked child never destroys `owner`, not even as it exits. It only calls `release(owner)`, at once.

    A fork copies objects but no threads. So a thread pool's destructor would wait for ever, and a device's would work
    on a driver that is not the child's.
    """
    _register_hooks()
    _disowned_after_fork[owner] = release


def is_forked() -> bool:
    """Whether this process is a copy of the one that imported Seamline."""
    return os.getpid() != _FIRST_PID


def _disown() -> None:
    for owner, release in list(_disowned_after_fork.items()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # the interpreter's exit would clear any other reference
        if release:
            release(owner)
    _disowned_after_fork.clear()


def _renew_torch_pool() -> None:
    """`torch.set_num_threads` starts a pool that PyTorch joins at exit, which crashes a child. Calling it again in the
    child makes PyTorch abandon the parent's pool."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(torch.get_num_threads())


@cache
def _register_hooks() -> None:
    """Only in a process that has had an engine."""
    os.register_at_fork(after_in_child=_disown)
    os.register_at_fork(after_in_child=_renew_torch_pool)
