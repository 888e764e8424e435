"""The thread that drives the schedulers and the ranks. Other threads reach it only through its inbox."""

import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from seamline.engine.cluster.exit_status import Script
from seamline.engine.requests.request import Request
from seamline.engine.scheduling.scheduler import Scheduler, route
from seamline.engine.supervision.workers import Workers
from seamline.errors import EngineError
from seamline.executor.descriptor import Reply, StepDescriptor
from seamline.planning.declarations import Collective

T = TypeVar("T")
Meter = Callable[[StepDescriptor], Counter[Collective]]  # the bytes that a step hands to the transport

IDLE_SECONDS = 0.5  # how often an idle loop looks for dead ranks
MASK_SECONDS = 0.001  # how often it looks again while all its requests wait for their grammars
ARRIVAL_SECONDS = 0.005  # how long a request may lie in the inbox while a replica or a pipeline has room for it
WATCH_SECONDS = 0.25  # how often the watchdog looks at a step that runs in this process
STEP_END_SECONDS = 5.0  # how long a shutdown waits for such a step, which nothing can interrupt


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


class EngineLoop:
    """Its callers take no lock, so that a stream or an engine may be collected as garbage on any thread, even its own.

    Ranks in this process run their steps on the loop's thread. So a second thread, the watchdog, times those steps, and
    fails the open requests if the engine stops while the loop is held in one.
    """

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
        self._watchdog = threading.Thread(target=self._watch, name="seamline-watchdog", daemon=True)
        self._collecting = False  # the loop's thread is with the workers, and so touches no scheduler
        self._failing_requests = threading.Lock()  # between those two threads
        self._pid = os.getpid()
        self._script = Script()
        self._script_failure: Exception | None = None  # what the other hosts are told of a shutdown

    def start(self, workers: Workers) -> None:
        self._workers = workers
        self._thread.start()  # if it was closed meanwhile, this only closes the workers
        self._watchdog.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue them all between the same two steps, so that their batching does not depend on timing."""

        def add() -> None:
            call = object()
            for request in requests:
                route(request, self._groups).add(request, call)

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
        self.check_process()
        if self._failure:
            raise EngineError(str(self._failure)) from self._failure

    def check_process(self) -> None:
        """A forked child has a copy of the engine, but none of its threads. It would wait for ever for an answer."""
        if os.getpid() != self._pid:
            raise EngineError(
                f"This engine belongs to process {self._pid}, and cannot be used in a forked child. "
                "Use it from threads, start another Engine in the child, or share one through `seamline serve`."
            )

    def close(self) -> None:
        """In a forked child it does nothing, since the ranks are the parent's."""
        if os.getpid() != self._pid:
            return
        if not self._failure:
            self._script_failure = self._script.failure()
            self._failure = self._failure or self._shutdown
        self._inbox.put(lambda: None)
        if self._watchdog.ident and threading.current_thread() not in (self._thread, self._watchdog):
            self._close_workers()  # this ends a step that runs in other processes
            self._watchdog.join()

    def _close_workers(self) -> None:
        self._workers.close(self._script_failure if self._failure is self._shutdown else self._failure)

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
            self._fail_requests()

    def _watch(self) -> None:
        """It ends with the loop's thread, or `STEP_END_SECONDS` after the engine has stopped within a step."""
        while self._thread.is_alive() and not (self._failure and self._collecting):
            self._thread.join(WATCH_SECONDS)
            try:
                self._workers.watch(WATCH_SECONDS)
            except EngineError as error:
                self._failure = self._failure or error
        self._fail_requests()
        self._thread.join(STEP_END_SECONDS)

    def _fail_requests(self) -> None:
        with self._failing_requests:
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
        elif answered := self._collect(ARRIVAL_SECONDS if has_room else IDLE_SECONDS):
            replica, answers = answered
            self._schedulers[replica].complete(answers)

    def _collect(self, seconds: float) -> tuple[int, list[Reply]] | None:
        self._collecting = True
        try:
            answered = self._workers.collect(seconds)
        finally:
            self._collecting = False
        return None if self._failure else answered  # the watchdog may be failing the step's requests

    def _empty_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
