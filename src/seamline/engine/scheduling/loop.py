"""The thread that drives the schedulers and the ranks. Other threads reach it only through its inbox."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from seamline.engine.requests.request import Request
from seamline.engine.scheduling.scheduler import Scheduler, route
from seamline.engine.supervision.workers import Workers
from seamline.errors import EngineError
from seamline.planning.declarations import Collective
from seamline.stream.descriptor import Descriptor

T = TypeVar("T")
Meter = Callable[[Descriptor], Counter[Collective]]  # the bytes that a step hands to the transport

IDLE_SECONDS = 0.5  # how often an idle loop looks for dead ranks
MASK_SECONDS = 0.001  # how often it looks again while all its requests wait for their grammars
ARRIVAL_SECONDS = 0.005  # how long a request may lie in the inbox while a replica or a pipeline has room for it


@dataclass(frozen=True)
class Stats:
    """Summed over all replicas and DP groups."""

    waiting: int
    running: int
    preemptions: int
    steps: int
    collective_bytes: dict[str, int]  # handed to the transport so far, by collective
    pages: int
    leased_pages: int  # held by running requests
    cached_pages: int  # held by none, and kept as prefixes
    verify_steps: int = 0  # drafts that were verified
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Loop:
    """It takes no lock, so that a stream or an engine may be collected as garbage on any thread, even this one."""

    def __init__(self, schedulers: Sequence[Scheduler], traffic: Meter | None) -> None:
        """`traffic` is None where a replica is one rank, which exchanges nothing."""
        self._failure: EngineError | None = None  # why it has stopped
        self._shutdown = EngineError("The engine was shut down.")  # the one reason that is no fault
        self._schedulers = schedulers
        self._groups = [group for scheduler in schedulers for group in scheduler.groups]
        self._traffic = traffic
        self._steps = 0
        self._sent: Counter[Collective] = Counter()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="seamline-loop", daemon=True)

    def start(self, workers: Workers) -> None:
        self._workers = workers
        self._thread.start()  # if it was closed meanwhile, this only closes the workers

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue them all between the same two steps, so that their batching does not depend on timing."""

        def add() -> None:
            for request in requests:
                route(request, self._groups).add(request)

        self._post(add)

    def abort(self, requests: Sequence[Request]) -> None:
        def drop() -> None:
            for group in self._groups:
                for request in requests:
                    group.abort(request, "The request was cancelled.")

        self._inbox.put(drop)

    def flush_cache(self) -> None:
        def flush() -> None:
            for group in self._groups:
                group.pool.flush()

        self._ask(flush)

    def stats(self) -> Stats:
        groups = self._groups
        return self._ask(
            lambda: Stats(
                waiting=sum(len(group.waiting) for group in groups),
                running=sum(len(group.running) for group in groups),
                preemptions=sum(group.preemptions for group in groups),
                steps=self._steps,
                collective_bytes={collective.value: count for collective, count in self._sent.items()},
                pages=sum(group.pool.pages for group in groups),
                leased_pages=sum(group.pool.pages - group.pool.available for group in groups),
                cached_pages=sum(group.pool.idle for group in groups),
                verify_steps=sum(group.acceptance.steps for group in groups),
                drafted_tokens=sum(group.acceptance.drafted for group in groups),
                accepted_tokens=sum(group.acceptance.accepted for group in groups),
            )
        )

    def check(self) -> None:
        if self._failure:
            raise EngineError(str(self._failure)) from self._failure

    def close(self) -> None:
        self._failure = self._failure or self._shutdown
        self._inbox.put(lambda: None)
        if self._thread.ident and threading.current_thread() is not self._thread:
            self._close_workers()  # ends a step that would otherwise be waited for
            self._thread.join()

    def _close_workers(self) -> None:
        self._workers.close(None if self._failure is self._shutdown else self._failure)

    def _post(self, task: Callable[[], None]) -> None:
        # A stopping loop notes why and then empties the inbox, so either it meets this task or we see the failure.
        self.check()
        if not self._thread.ident:
            raise EngineError("The engine has no weights yet. They load when the block of `Engine.starting` ends.")
        self._inbox.put(task)
        self.check()

    def _ask(self, question: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self._post(lambda: answer.set_result(question()))
        return answer.result()

    def _serve(self) -> None:
        try:
            while not self._failure:
                self._turn()
        except EngineError as error:
            self._failure = self._failure or error
        except BaseException as error:
            failure = EngineError(f"The engine stopped: its loop failed with {error!r}")
            failure.__cause__ = error
            self._failure = self._failure or failure
        try:
            self._close_workers()
        finally:
            self._empty_inbox()
            for group in self._groups:
                for request in (*group.running, *group.waiting):
                    request.abort(str(self._failure))

    def _turn(self) -> None:
        self._empty_inbox()
        busy = has_room = False
        for replica, scheduler in enumerate(self._schedulers):
            while descriptor := scheduler.next_step():
                self._workers.submit(replica, descriptor)
                self._steps += 1
                if self._traffic:
                    self._sent.update(self._traffic(descriptor))
            busy = busy or bool(scheduler.in_flight)
            has_room = has_room or scheduler.has_room
        if not busy:
            self._workers.check()
            with suppress(queue.Empty):
                self._inbox.get(timeout=MASK_SECONDS if any(group.load for group in self._groups) else IDLE_SECONDS)()
        elif answered := self._workers.collect(ARRIVAL_SECONDS if has_room else IDLE_SECONDS):
            replica, answers = answered
            self._schedulers[replica].complete(answers)

    def _empty_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
