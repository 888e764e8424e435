"""The engine process of a host other than 0.

Its ranks get their steps straight from host 0. So it only starts them, reports deaths and signals, and ends them.
"""

import logging
import math
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, NoReturn

import msgspec

from seamline.engine.cluster.host_group import HostGroup
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import frame, poll_for, raw_frame
from seamline.engine.ranks.messages import HostExit, HostSignalled, ProcessExited, StatusReply, StatusRequest
from seamline.engine.ranks.rank_processes import RankProcesses
from seamline.errors import EngineError
from seamline.processes import REPEAT_SECONDS, STOP_SIGNALS

logger = logging.getLogger("seamline")

SCRIPT_GRACE_SECONDS = 30.0  # how long a signalled host waits for a program on host 0 that is not known to drain
SIGNAL_POLL_SECONDS = 0.25

_decoder = msgspec.msgpack.Decoder(StatusRequest | HostExit)


def run_follower(rank_config: RankConfig, host_group: HostGroup) -> NoReturn:
    """Run this host's ranks until host 0 ends. Then raise its error, or exit this process if it had none."""
    (link,) = host_group.links
    local_ranks = ranks_on(rank_config.settings)
    host_0_drains = host_group.command is not None and host_group.command.drains
    signals = _SignalForwarder(link, grace_seconds=math.inf if host_0_drains else SCRIPT_GRACE_SECONDS)

    with closing(host_group), signals.installed():
        rank_channels = [host_group.rank_channels[rank] for rank in local_ranks]
        processes = RankProcesses(rank_config, rank_channels, host_group.network)
        try:
            first, last = local_ranks[0], local_ranks[-1]
            ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
            logger.warning("Host %d runs %s until %s ends.", rank_config.settings.node_rank, ranks, link)
            host_exit = _wait_for_host_0(processes, link, local_ranks, signals)
        finally:
            processes.stop()
            processes.fork_server_channel.socket.close()
    if host_exit.failure:
        raise host_exit.to_error(link)
    raise SystemExit(0)


class _ReceivedSignal(NamedTuple):
    time: float
    name: str


class _SignalForwarder:
    """When all hosts are told to stop at once, host 0 needs this host's ranks until it has drained.

    So a first SIGTERM or SIGINT is only forwarded to host 0. This host ends at a second one, or after a grace period.
    """

    def __init__(self, link: HostLink, grace_seconds: float) -> None:
        self._link = link
        self._grace_seconds = grace_seconds
        self._received: list[_ReceivedSignal] = []
        self._forwarded = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Catch the signals within the block. A script that handles or ignores one itself keeps doing so."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    previous_handlers[number] = signal.signal(number, self._record)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Forward a signal that has come, and raise EngineError once this host should wait no longer."""
        if not self._received:
            return
        first, last = self._received[0], self._received[-1]
        if not self._forwarded:
            self._forwarded = True
            logger.warning("Got %s, and waiting for %s to end. A second signal ends the wait.", first.name, self._link)
            self._link.channel.send(frame(HostSignalled(first.name)))
        got_second_signal = last.time - first.time > REPEAT_SECONDS
        grace_is_over = time.monotonic() - first.time > self._grace_seconds
        if got_second_signal or grace_is_over:
            raise EngineError(
                f"The engine stopped: this host got {first.name}, and has left before {self._link} ended."
            )

    def _record(self, number: int, _frame: object) -> None:
        self._received.append(_ReceivedSignal(time.monotonic(), signal.Signals(number).name))


def _wait_for_host_0(
    processes: RankProcesses, link: HostLink, local_ranks: range, signals: _SignalForwarder
) -> HostExit:
    """Returns host 0's last message."""
    fork_server_fd = processes.fork_server_channel.socket.fileno()
    poll = select.poll()
    poll.register(fork_server_fd, select.POLLIN)
    poll.register(link.channel.socket, select.POLLIN)
    while True:
        signals.check()
        for fd, _ in poll_for(poll, SIGNAL_POLL_SECONDS):
            if fd == fork_server_fd:
                is_alive = _forward_from_fork_server(processes, link)
                if not is_alive:
                    poll.unregister(fd)
            else:
                host_exit = _serve_host_0(processes, link, local_ranks)
                if host_exit:
                    return host_exit


def _forward_from_fork_server(processes: RankProcesses, link: HostLink) -> bool:
    """Returns whether the fork server is still alive.

    A death is left to host 0. It hears from all hosts, and so can tell the root cause from the failures that follow.
    """
    bodies = processes.fork_server_channel.read()
    if bodies is None:
        link.channel.send(frame(ProcessExited(rank=None, status=processes.wait())))
        return False
    for body in bodies:
        link.channel.send(raw_frame(body))
    return True


def _serve_host_0(processes: RankProcesses, link: HostLink, local_ranks: range) -> HostExit | None:
    """Reply to host 0's status requests. Returns its `HostExit`, if that has come."""
    bodies = link.channel.read()
    if bodies is None:
        raise EngineError(link.describe_loss())
    for body in bodies:
        message = _decoder.decode(body)
        if isinstance(message, HostExit):
            return message
        statuses = bytes(processes.status_table.part(local_ranks))
        link.channel.send(frame(StatusReply(statuses)))
    return None
