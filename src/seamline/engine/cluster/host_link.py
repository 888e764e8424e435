"""The connection between host 0 and another host, and how its loss is noticed."""

import errno
import math
import socket
from dataclasses import dataclass, field

from seamline.engine.ranks.channel import Channel

LEAST_SILENCE_SECONDS, MOST_SILENCE_SECONDS = 2.0, 86400.0  # TCP's probes come in whole seconds


@dataclass
class HostLink:
    """The connection to another host's front process. It carries no steps, so it is nearly always silent."""

    host: int
    channel: Channel
    address: str = field(init=False)

    def __post_init__(self) -> None:
        self.address = self.channel.peer

    def __str__(self) -> str:
        return f"host {self.host} ({self.address})"

    def guard(self, watchdog: float) -> None:
        """Have Linux probe the other end, so that a cut is found even while idle, and a busy process is no cut.

        A frame that is sent into the silence starts its count anew, so it may last only half the watchdog's time.
        """
        silence, end = min(max(watchdog / 2, LEAST_SILENCE_SECONDS), MOST_SILENCE_SECONDS), self.channel.socket
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * silence))
        for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            end.setsockopt(socket.IPPROTO_TCP, name, math.ceil(silence / 10))

    def loss(self) -> str:
        """For a link whose channel has ended."""
        if (fault := self.channel.fault) is None or isinstance(fault, ConnectionError):
            return f"The engine stopped: the process on {self} has ended."
        if fault.errno == errno.EBADMSG:
            return f"The engine stopped: a message from {self} was changed on its way."
        return f"The engine stopped: {self} is down, or the link to it is cut ({fault.strerror})."
