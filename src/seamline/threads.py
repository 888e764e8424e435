"""A pool of threads that still works after the main thread has ended."""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

EXIT_SECONDS = 5.0  # how long the interpreter's exit waits for the tasks that are running

_running: set[Future[Any]] = set()


class DaemonPool(Executor):
    """`ThreadPoolExecutor` refuses all work once the main thread returns, although the user's threads may run on.

    Threads start as they are needed, and end when the pool is collected.
    """

    def __init__(self, most_threads: int, name: str, initializer: Callable[[], None] = lambda: None) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._unstarted = threading.Semaphore(most_threads)
        self._name, self._initializer = name, initializer
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            arguments = (self._tasks, self._idle, self._initializer)
            threading.Thread(target=_work, args=arguments, name=self._name, daemon=True).start()
        return future


def _work(tasks: _Tasks, idle: threading.Semaphore, initializer: Callable[[], None]) -> None:
    initializer()
    while task := tasks.get():
        _run(*task)
        del task  # it may refer to the pool, which could then never be collected
        idle.release()
    tasks.put(None)  # for the next thread


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        _running.add(future)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        _running.discard(future)


@atexit.register
def _wait_for_running_tasks() -> None:
    """A daemon thread that returns from PyTorch into an interpreter that has ended aborts the process."""
    wait(_running.copy(), EXIT_SECONDS)


os.register_at_fork(after_in_child=_running.clear)
