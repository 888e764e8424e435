"""The front process of a host other than 0. Its ranks speak with host 0 themselves, so it only stands guard."""

import logging
import math
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NoReturn

import msgspec

from seamline.engine.cluster.host_group import HostGroup
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import (
    Exited,
    HostExit,
    Signalled,
    StatusReply,
    StatusRequest,
    frame,
    raw_frame,
    wait,
)
from seamline.engine.ranks.rank_processes import RankProcesses
from seamline.errors import EngineError
from seamline.processes import REPEAT_SECONDS, STOP_SIGNALS

logger = logging.getLogger("seamline")

SCRIPT_GRACE_SECONDS = 30.0  # how long a signalled host stays for a program on host 0 that is not known to drain
LOOK_SECONDS = 0.25  # how often it looks for a signal

_decode = msgspec.msgpack.Decoder(StatusRequest | HostExit).decode


def follow(job: RankConfig, host_group: HostGroup) -> NoReturn:
    """Run this host's ranks until host 0 ends. Then raise its error, or end this process if it had none."""
    (link,), here = host_group.links, ranks_on(job.settings)
    grace = math.inf if host_group.command and host_group.command.drains else SCRIPT_GRACE_SECONDS
    with closing(host_group), _Signals(link, grace).caught() as signals:
        processes = RankProcesses(job, [host_group.ranks[rank] for rank in here], host_group.network)
        try:
            ranks = f"ranks {here[0]} to {here[-1]}" if len(here) > 1 else f"rank {here[0]}"
            logger.warning("Host %d runs %s until %s ends.", job.settings.node_rank, ranks, link)
            ended = _guard(processes, link, here, signals)
        finally:
            processes.stop()
            processes.parent.socket.close()
    if ended.failure:
        raise ended.error(link)
    raise SystemExit(0)


class _Signals:
    """When a whole job is told to stop, host 0 needs this host's ranks until it has drained.

    So a first SIGTERM or SIGINT is only passed on to host 0. A second one ends this host, as does the end of its grace.
    """

    def __init__(self, link: HostLink, grace: float) -> None:
        self._link, self._grace = link, grace
        self._arrivals: list[tuple[float, str]] = []  # each signal's time and name
        self._passed_on = False

    @contextmanager
    def caught(self) -> Iterator["_Signals"]:
        """A script that handles or ignores a signal itself keeps doing so."""
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        may_catch = threading.current_thread() is threading.main_thread()
        numbers = [number for number in STOP_SIGNALS if may_catch and signal.getsignal(number) in defaults]
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        self._arrivals.append((time.monotonic(), signal.Signals(number).name))

    def act(self) -> None:
        if not self._arrivals:
            return
        (first, name), (last, _) = self._arrivals[0], self._arrivals[-1]
        if not self._passed_on:
            self._passed_on = True
            logger.warning("Got %s, and waiting for %s to end. A second signal ends the wait.", name, self._link)
            self._link.channel.send(frame(Signalled(name)))
        if last - first > REPEAT_SECONDS or time.monotonic() - first > self._grace:
            raise EngineError(f"The engine stopped: this host got {name}, and has left before {self._link} ended.")


def _guard(processes: RankProcesses, link: HostLink, here: range, signals: _Signals) -> HostExit:
    """A death goes to host 0, which hears of all hosts, and so can tell the cause from its echoes."""
    poll = select.poll()
    for channel in (processes.parent, link.channel):
        poll.register(channel.socket, select.POLLIN)
    while True:
        signals.act()
        for file, _ in wait(poll, LOOK_SECONDS):
            if file == processes.parent.socket.fileno():
                if (reports := processes.parent.read()) is None:
                    poll.unregister(file)
                    link.channel.send(frame(Exited(None, processes.status())))
                for body in reports or ():
                    link.channel.send(raw_frame(body))
                continue
            if (orders := link.channel.read()) is None:
                raise EngineError(link.loss())
            for order in map(_decode, orders):
                if isinstance(order, HostExit):
                    return order
                link.channel.send(frame(StatusReply(bytes(processes.status_table.part(here)))))
