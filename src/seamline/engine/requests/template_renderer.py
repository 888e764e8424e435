"""Renders chat templates in worker processes, so that one which loops or fills memory fails only its own request."""

import json
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from seamline.engine.requests import template_worker
from seamline.errors import EngineError, InputError
from seamline.vision.cancellation import abandoned

MOST_WORKERS = 8
CROWDED_SECONDS = 0.5  # a real template takes milliseconds, so a longer wait for a worker starts another
POLL_SECONDS = 0.05

_LIMITS = {
    -signal.SIGALRM: f"takes more than {template_worker.SECONDS} seconds",
    template_worker.OUT_OF_MEMORY: f"needs more than {template_worker.MEMORY_BYTES >> 30} GiB of memory",
}


class TemplateRenderer:
    """Any number of threads may share one. The first worker starts with the first chat."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: set[_Worker] = set()
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._stop_workers = weakref.finalize(self, _kill_all, self._workers)

    def render(self, messages: Sequence[Mapping[str, Any]], template: str, variables: Mapping[str, Any]) -> str:
        request = json.dumps([messages, template, variables]).encode()
        worker = self._take_worker()
        try:
            answer = self._ask(worker, request)
        except BaseException:
            self._retire(worker)
            raise
        self._idle.put(worker)
        if "error" in answer:
            raise InputError(f"The model's chat template refuses these messages: {answer['error']}")
        return answer["text"]

    def close(self) -> None:
        """End the workers, and with them the renderings that are under way."""
        self._stop_workers()

    def _take_worker(self) -> "_Worker":
        crowded_at = time.monotonic() + CROWDED_SECONDS
        while True:
            self._check_wanted()
            with self._lock:
                crowded = time.monotonic() > crowded_at and len(self._workers) < MOST_WORKERS
                if crowded or not self._workers:
                    try:
                        self._workers.add(worker := _Worker())
                        return worker
                    except OSError as error:  # out of processes or open files
                        if not self._workers:
                            raise EngineError(f"No process can be started for the chat template: {error}.") from None
            with suppress(queue.Empty):
                worker = self._idle.get(timeout=POLL_SECONDS)
                if worker.process.poll() is None:
                    return worker
                self._retire(worker)

    def _ask(self, worker: "_Worker", request: bytes) -> dict[str, str]:
        try:
            worker.connection.send_bytes(request)
            while not worker.connection.poll(POLL_SECONDS):
                self._check_wanted()
            answer: dict[str, str] = json.loads(worker.connection.recv_bytes())
            return answer
        except (EOFError, OSError):
            self._check_wanted()
            status = worker.process.wait()
            fault = _LIMITS.get(status, f"ends its process with status {status}")
            raise InputError(
                f"The model's chat template {fault} on these messages. Send fewer, or correct the template."
            ) from None

    def _check_wanted(self) -> None:
        if not self._stop_workers.alive:
            raise EngineError("The engine was shut down.")
        if (left := abandoned.get()) and left.is_set():
            raise CancelledError

    def _retire(self, worker: "_Worker") -> None:
        worker.kill()
        worker.connection.close()
        self._workers.discard(worker)


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),  # a notebook may have added to it
            "OPENBLAS_NUM_THREADS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", template_worker.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | variables,
                process_group=0,  # Ctrl-C is for the parent to act on
            )

    def kill(self) -> None:
        with self.process:  # which closes its pipe, and waits
            self.process.kill()


def _kill_all(workers: set[_Worker]) -> None:
    for worker in list(workers):
        worker.kill()
