"""One process for each rank, on this host or on others, and their supervision from host 0's front process."""

import errno
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import msgspec

from seamline import errors
from seamline.engine.cluster.host_group import HostGroup
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import (
    Channel,
    Exited,
    Failed,
    LoadProgress,
    Ready,
    Report,
    Signalled,
    StatusReply,
    StatusRequest,
    StepOutput,
    frame,
    wait,
)
from seamline.engine.ranks.rank_processes import EXIT_SECONDS, RankProcesses
from seamline.engine.supervision.process_names import ProcessNames
from seamline.engine.supervision.step_tracker import StepTracker
from seamline.engine.supervision.workers import Workers
from seamline.errors import EngineError
from seamline.executor.descriptor import Reply, StepDescriptor
from seamline.processes import disown_after_fork

ECHO_SECONDS = 0.2  # a death makes the peers of a rank fail too, and their word may arrive first by this much
NETWORK_SECONDS = 1.0  # for word from another host
LOADING_SECONDS = 600.0  # the least silence that counts as stuck while loading, since a disk may be slow

_decode = msgspec.msgpack.Decoder(Report).decode


class ProcessWorkers(Workers):
    """The front never blocks on a write: a rank that is busy answering one step cannot be made to read the next.

    There is a channel to each rank. After those comes one for each host, on which deaths are told: to the ranks'
    parent on this host, and to the front process of any other.
    """

    def __init__(self, job: RankConfig, progress: Callable[[float], None] | None, host_group: HostGroup | None) -> None:
        layout = job.settings.layout
        self._settings, self._watchdog = job.settings, job.settings.watchdog_timeout
        self._progress = progress
        self._host_group = host_group = host_group or HostGroup()
        self._links = {link.host: link for link in host_group.links}
        self._names = ProcessNames(job.settings, self._links)
        self._steps = StepTracker(layout)
        self._loaded = [0.0] * layout.ranks
        self._loading = set(range(layout.ranks))
        self._failure: str | None = None
        self._fault: BaseException | None = None  # what the other hosts will be told
        self._lock = threading.RLock()  # held while the sockets are in use

        pairs = [socket.socketpair() for _ in ranks_on(job.settings)]
        self._processes = RankProcesses(job, [Channel(theirs) for _, theirs in pairs], host_group.network)
        self._hosts = [self._processes.parent, *(link.channel for link in host_group.links)]
        self._channels = [Channel(ours) for ours, _ in pairs]
        self._channels += [host_group.ranks[rank] for rank in range(len(pairs), layout.ranks)] + self._hosts
        self._numbers = {channel.socket.fileno(): number for number, channel in enumerate(self._channels)}
        self._poll = _poll_of(self._channels)
        disown_after_fork(self, ProcessWorkers._close_copies)
        try:
            for channel in self._channels:
                channel.socket.setblocking(False)
            self._await_loading()
        except BaseException as error:
            self.close(error)
            raise

    def submit(self, replica: int, descriptor: StepDescriptor) -> None:
        framed = frame(descriptor)
        with self._lock:
            self._raise_if_stopped()
            self._steps.submit(replica)
            for rank in self._steps.ranks_of(replica):
                self._send(self._channels[rank], framed)

    def collect(self, timeout: float | None = None) -> tuple[int, list[Reply]] | None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._lock:
            self._raise_if_stopped()
            heard_until = -math.inf  # a step is late only if we have listened since its time ran out
            while True:
                oldest, now = self._steps.oldest(), time.monotonic()
                stuck_at = oldest[0][0] + self._watchdog if oldest else math.inf
                for _, replica in oldest if now < stuck_at else oldest[:1]:  # busy replicas must not hide a stuck one
                    if (drawn := self._steps.take(replica)) is not None:
                        return replica, drawn
                if heard_until >= stuck_at:
                    self._fetch_statuses()
                    self._fail(self._steps.overdue(oldest[0][1], self._processes.status_table, self._watchdog))
                if heard_until >= deadline:
                    return None
                if not self._listen(min(deadline, stuck_at) - now):
                    heard_until = now

    def check(self) -> None:
        with self._lock:
            self._raise_if_stopped()
            self._listen(0)

    def close(self, fault: BaseException | None = None) -> None:
        if not self._failure:
            self._fault, self._failure = fault, str(fault or "") or "The engine was shut down."
        self._processes.stop()  # this also wakes a thread that is in `collect`, which then gives up the lock
        with self._lock:
            for channel in self._channels[: len(self._loaded) + 1]:  # the links to other hosts are the party's
                channel.socket.close()
            self._host_group.end(self._fault)

    def _close_copies(self) -> None:
        """In a forked child. Its copies of the sockets would hide the parent's death from the other hosts."""
        for channel in self._channels:
            channel.socket.close()
        self._host_group.close()

    def _await_loading(self) -> None:
        heard = time.monotonic()
        while self._loading:
            now, patience = time.monotonic(), max(self._watchdog, LOADING_SECONDS)
            if self._listen(heard + patience - now):
                heard = time.monotonic()
            elif now >= heard + patience:
                late = ", ".join(
                    f"{self._names.rank(rank)} is at {self._loaded[rank]:.0%}" for rank in sorted(self._loading)
                )
                self._fail(
                    f"Loading has stood still for {patience:g} s: {late}. "
                    "If the disk is only slow, raise --watchdog-timeout above that."
                )

    def _send(self, channel: Channel, framed: bytes) -> None:
        if not channel.send(framed):
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def _listen(self, seconds: float) -> bool:
        """Wait up to `seconds` for the sockets, and serve them. Returns whether any needed it."""
        events = wait(self._poll, seconds)
        self._raise_if_stopped()
        for file, event in events:
            number = self._numbers[file]
            channel = self._channels[number]
            if event & select.POLLOUT and channel.flush():
                self._poll.modify(file, select.POLLIN)
            if event & ~select.POLLOUT:
                frames = channel.read()
                if frames is None:
                    cause = f" ({channel.fault.strerror})" if channel.fault else ""
                    lost = f"The engine stopped: the connection to {self._sender(number)} has ended{cause}."
                    if channel.fault and channel.fault.errno == errno.EBADMSG:  # no death will explain it
                        self._fail(lost)
                    self._fail(self._death(EXIT_SECONDS) or lost)
                for body in frames:
                    self._handle(number, _decode(body))
        return bool(events)

    def _handle(self, number: int, report: Report) -> None:
        match report:
            case StepOutput(answer):
                self._steps.answer(number, answer)
            case LoadProgress(fraction):
                self._loaded[number] = fraction
                if self._progress:
                    self._progress(sum(self._loaded) / len(self._loaded))
            case Signalled(name):
                self._note_signal(self._links[number - len(self._loaded)], name)
            case Ready():
                self._loading.remove(number)
            case Exited():
                self._fail(self._names.describe_exit(number - len(self._loaded), report))
            case Failed(kind, message, trace):
                own, who = getattr(errors, kind, None), self._sender(number)
                if own and issubclass(own, errors.InputError) and self._loading:
                    self._fail(f"From {who}: {message}" if self._links else message, own)
                if death := self._death(NETWORK_SECONDS if self._links else ECHO_SECONDS):
                    self._fail(death)
                if own and issubclass(own, EngineError):
                    self._fail(f"The engine stopped: {who} failed. {message}", own)
                self._fail(f"The engine stopped: {who} failed with {kind}: {message}", trace=trace)

    def _note_signal(self, link: HostLink, name: str) -> None:
        """Another host has been told to stop. A server drains, as if it had been told itself."""
        if self._loading:
            self._fail(f"The engine stopped: {link} got {name} while the model loaded.")
        if command := self._host_group.command:
            command.stop_asked.set()

    def _death(self, seconds: float) -> str | None:
        """What any host says within `seconds` about a death, if anything."""
        return next((word for _, word in self._hear_hosts(seconds) if isinstance(word, str)), None)

    def _fetch_statuses(self) -> None:
        """Fetch the other hosts' parts of the board."""
        status_table, silent = self._processes.status_table, set(self._links)
        for host, link in self._links.items():
            status_table.forget(ranks_on(self._settings, host))
            link.channel.send(frame(StatusRequest()))
        words = self._hear_hosts(NETWORK_SECONDS)
        while silent and (heard := next(words, None)):
            host, word = heard
            if isinstance(word, str):
                self._fail(word)
            status_table.part(ranks_on(self._settings, host))[:] = word.memory
            silent.remove(host)

    def _hear_hosts(self, seconds: float) -> Iterator[tuple[int, str | StatusReply]]:
        """What each host says within `seconds`. A death, its own included, comes in words."""
        poll, deadline = _poll_of(self._hosts), time.monotonic() + seconds
        while events := wait(poll, deadline - time.monotonic()):
            for file, _ in events:
                host = self._numbers[file] - len(self._loaded)
                if (frames := self._hosts[host].read()) is None:
                    link = self._links.get(host)
                    yield (
                        host,
                        link.loss() if link else self._names.describe_exit(0, Exited(None, self._processes.status())),
                    )
                    return
                for report in map(_decode, frames):
                    if isinstance(report, Exited):
                        yield host, self._names.describe_exit(host, report)
                    elif isinstance(report, StatusReply):
                        yield host, report

    def _sender(self, number: int) -> str:
        host = number - len(self._loaded)
        return self._names.rank(number) if host < 0 else self._names.parent(host)

    def _fail(self, message: str, kind: type[Exception] = EngineError, trace: str = "") -> NoReturn:
        self._raise_if_stopped()
        error = kind(message)
        self.close(error)
        if trace:
            error.add_note(trace)
        raise error

    def _raise_if_stopped(self) -> None:
        if self._failure:
            raise EngineError(self._failure)


def _poll_of(channels: list[Channel]) -> select.poll:
    poll = select.poll()
    for channel in channels:
        poll.register(channel.socket, select.POLLIN)
    return poll
