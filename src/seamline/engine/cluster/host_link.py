"""The control connection between host 0 and another host, and how its loss is noticed."""

import errno
import math
import socket
from dataclasses import dataclass

from seamline.engine.ranks.channel import Channel

MIN_KEEPALIVE_TIMEOUT = 2.0  # seconds. TCP's probes come in whole seconds
MAX_KEEPALIVE_TIMEOUT = 86400.0
PROBES_PER_TIMEOUT = 10


@dataclass
class HostLink:
    """The connection to another host's engine process. It carries no steps, so it is nearly always silent."""

    host: int
    channel: Channel

    @property
    def address(self) -> str:
        return self.channel.peer_address

    def __str__(self) -> str:
        return f"host {self.host} ({self.address})"

    def enable_keepalive(self, watchdog_timeout: float) -> None:
        """Have Linux probe the other end. That finds a cut link even while idle, and takes no busy process for one.

        Sending a frame into the silence restarts TCP's timer, so the timeout may be only half the watchdog's.
        """
        timeout = min(max(watchdog_timeout / 2, MIN_KEEPALIVE_TIMEOUT), MAX_KEEPALIVE_TIMEOUT)
        probe_interval = math.ceil(timeout / PROBES_PER_TIMEOUT)
        sock = self.channel.socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * timeout))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_interval)

    def describe_loss(self) -> str:
        """The error message for a link whose connection has ended."""
        error = self.channel.error
        if error is None or isinstance(error, ConnectionError):
            return f"The engine stopped: the process on {self} has ended."
        if error.errno == errno.EBADMSG:
            return f"The engine stopped: a message from {self} was changed on its way."
        return f"The engine stopped: {self} is down, or the link to it is cut ({error.strerror})."
