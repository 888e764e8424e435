"""All ranks in this process. They share one backend, and take turns on the thread that collects."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch

from seamline.engine.preparation.cores import Machine
from seamline.engine.ranks.rank import Rank, open_backend
from seamline.engine.supervision.step_tracker import Answer, StepTracker
from seamline.engine.supervision.workers import Workers
from seamline.errors import EngineError
from seamline.executor.descriptor import Reply, StepDescriptor
from seamline.processes import disown_after_fork, is_forked
from seamline.transport.interface import Transport
from seamline.transport.local_links import LocalLinks, Posts
from seamline.transport.padded import PaddedTransport
from seamline.transport.status_table import RankStatus, StatusTable

if TYPE_CHECKING:
    from seamline.engine.preparation.deployment import RankConfig


class _Mover(Protocol):
    @property
    def moves(self) -> int: ...


@dataclass(slots=True)
class _Member:
    number: int  # within the engine
    rank: Rank
    mover: _Mover
    queue: deque[Generator[None, None, Answer]] = field(default_factory=deque)  # its steps; the first may have begun


@dataclass(slots=True)
class _Running:
    """The step that `collect` is running."""

    replica: int
    watched_seconds: float = 0.0  # no clock counts these, since a process that was suspended is not stuck


class LocalWorkers(Workers):
    """A step runs to its end within `collect`, so its timeout has nothing to wait for. `watch` times it."""

    def __init__(self, job: RankConfig, progress: Callable[[float], None] | None) -> None:
        layout = job.settings.layout
        (affinity,) = Machine.detect().affinities(1, job.settings.threads)
        # Each thread has a current device of its own, and the one that steps is not the one that loads.
        self._on_device = partial(torch.accelerator.device_index, job.device_index)
        self._step_threads = job.settings.threads if job.settings.kernels == "reference" else None
        self._steps = StepTracker(layout)
        self._status_table = StatusTable.create(layout.ranks)
        self._order: deque[int] = deque()  # the replica of each step in flight
        self._failure: str | None = None
        self._watchdog = job.settings.watchdog_timeout
        self._running: _Running | None = None

        def report(number: int, loaded: float) -> None:
            if progress:
                progress((number + loaded) / layout.ranks)

        self._replicas: list[list[_Member]] = []
        # OpenMP's threads do not survive a fork, and the thread that forked would wait for them in its next shared op.
        with self._on_device(), _torch_threads(1 if is_forked() else job.settings.threads):
            backend = open_backend(job, affinity.threads, affinity.cores)
            disown_after_fork(backend)
            disown_after_fork(self)
            for replica in range(layout.dp_size):
                numbers, members = self._steps.ranks_of(replica), []
                for index, (transport, mover) in enumerate(
                    _connect(job, list(map(self._status_table.rank_status, numbers)))
                ):
                    rank = Rank(job, index, backend, transport, partial(report, numbers[index]))
                    members.append(_Member(numbers[index], rank, mover))
                self._replicas.append(members)

    def submit(self, replica: int, descriptor: StepDescriptor) -> None:
        replicas = self._replicas
        self.check()
        self._steps.submit(replica)
        self._order.append(replica)
        for member in replicas[replica]:
            member.queue.append(member.rank.step(descriptor))

    def collect(self, timeout: float | None = None) -> tuple[int, list[Reply]] | None:
        replicas = self._replicas
        self.check()
        if not self._order:
            return None
        replica = self._order.popleft()
        self._running = _Running(replica)
        try:
            with self._on_device(), _torch_threads(self._step_threads):
                while (drawn := self._steps.take(replica)) is None:
                    self._take_turns(replica, replicas[replica])
        except BaseException as error:  # the ranks are stranded within a step, so there is no going on
            self._failure = str(error) if isinstance(error, EngineError) else "A step was interrupted."
            raise
        finally:
            self._running = None
        return replica, drawn

    def tick_watchdog(self, seconds: float) -> None:
        if running := self._running:
            if running.watched_seconds >= self._watchdog:
                raise EngineError(self._steps.overdue(running.replica, self._status_table, self._watchdog))
            running.watched_seconds += seconds

    def _take_turns(self, replica: int, members: list[_Member]) -> None:
        """Let each rank run until it ends a step or must wait."""
        moved = False
        for member in members:
            if not member.queue:
                continue
            moves = member.mover.moves
            try:
                next(member.queue[0])
                moved |= member.mover.moves != moves
            except StopIteration as end:
                member.queue.popleft()
                self._steps.answer(member.number, end.value)
                moved = True
            except EngineError:
                raise
            except Exception as error:
                raise EngineError(f"The engine stopped: rank {member.number} failed with {error!r}") from error
        if not moved:
            raise EngineError(f"No rank can go on.\n{self._steps.describe_ranks(replica, self._status_table)}")

    def check(self) -> None:
        if self._failure:
            raise EngineError(self._failure)

    def close(self, fault: BaseException | None = None) -> None:
        self._failure = self._failure or "The engine was shut down."
        self._replicas = []  # a step that is running on another thread keeps its ranks until it ends


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    """For PyTorch's ops within the block. The process is the caller's, so its own setting comes back afterwards."""
    if count is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _connect(job: RankConfig, statuses: list[RankStatus]) -> Iterator[tuple[Transport, _Mover]]:
    """The transports of one replica."""
    if job.settings.pad_steps:
        posts: Posts = {}
        for rank, rank_status in enumerate(statuses):
            links = LocalLinks(posts, rank, rank_status)
            yield PaddedTransport(links), links
        return
    from seamline.transport.shared_memory import SharedMemoryTransport, SharedRegion, Waiting  # devices do without C++

    segment = SharedRegion(job.topology)
    for rank, rank_status in enumerate(statuses):
        transport = SharedMemoryTransport(segment, rank, rank_status, Waiting.GIVE_UP)
        yield transport, transport
