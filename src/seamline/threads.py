"""A thread pool that still works after the main thread has ended."""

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

_Task = tuple[Future[Any], Callable[[], Any]]
_TaskQueue = queue.SimpleQueue[_Task | None]  # None tells the threads to end

EXIT_SECONDS = 5.0  # how long the interpreter's exit waits for the tasks that are running

_running_tasks: set[Future[Any]] = set()


class DaemonPool(Executor):
    """An executor on daemon threads. They start as they are needed, and end when the pool is garbage collected.

    `ThreadPoolExecutor` would refuse all work once the main thread returns, although the user's threads may run on.
    """

    def __init__(self, max_threads: int, name: str, initializer: Callable[[], None] = lambda: None) -> None:
        self._tasks: _TaskQueue = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._unstarted_threads = threading.Semaphore(max_threads)
        self._name = name
        self._initializer = initializer
        end_threads = weakref.finalize(self, self._tasks.put, None)
        end_threads.atexit = False

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        has_idle_thread = self._idle_threads.acquire(blocking=False)
        if not has_idle_thread and self._unstarted_threads.acquire(blocking=False):
            arguments = (self._tasks, self._idle_threads, self._initializer)  # not the pool, which must be collectable
            threading.Thread(target=_run_thread, args=arguments, name=self._name, daemon=True).start()
        return future


def _run_thread(tasks: _TaskQueue, idle_threads: threading.Semaphore, initializer: Callable[[], None]) -> None:
    initializer()
    while task := tasks.get():
        _run_task(*task)
        del task  # it may refer to the pool, which could then never be collected
        idle_threads.release()
    tasks.put(None)  # for the next thread


def _run_task(future: Future[T], function: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    _running_tasks.add(future)
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
    _running_tasks.discard(future)


@atexit.register
def _wait_for_running_tasks() -> None:
    """A daemon thread that returns from PyTorch into an interpreter that has ended aborts the process."""
    wait(_running_tasks.copy(), EXIT_SECONDS)


os.register_at_fork(after_in_child=_running_tasks.clear)
