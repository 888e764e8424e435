"""Threads on each of which PyTorch runs serially.

How PyTorch shares an op among its own threads changes the order of a matmul's sums, and which elements miss the vector
unit. So the caller cuts the work into pieces that do not depend on the count of threads, and each piece gets one.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import TypeVar

import torch

from seamline.threads import DaemonPool
from seamline.vision.cancellation import abandoned

T = TypeVar("T")
R = TypeVar("R")

_set_threads_lock = threading.Lock()


class SerialThreadPool:
    def __init__(self, threads: int, check: Callable[[], None]) -> None:
        """`check` is called before each piece, and raises to end the work early."""
        self._pool = DaemonPool(threads, "seamline-vision", _use_one_torch_thread)
        self._check = check

    def map(self, work: Callable[[T], R], pieces: Iterable[T]) -> list[R]:
        """The results of `work` on each piece, in order."""
        caller_left = abandoned.get()

        def run(piece: T) -> R:
            self._check()
            if caller_left and caller_left.is_set():
                raise CancelledError
            with torch.inference_mode():
                return work(piece)

        return list(self._pool.map(run, pieces))


def _use_one_torch_thread() -> None:
    """PyTorch keeps a count for each thread, but makes the last one set the default for new threads. That is undone."""
    with _set_threads_lock:
        restore = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restore.start()
        restore.join()
