"""The TCP connections between host 0 and the others: how they are made, and how the loss of one is noticed."""

import errno
import ipaddress
import logging
import math
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from seamline.engine.preparation.hosts import Address
from seamline.engine.ranks.channel import Channel, frame
from seamline.errors import EngineError, InputError

logger = logging.getLogger("seamline")

T = TypeVar("T")

GREETING = b"seamline"  # every connection opens with a frame that begins so
MOST_GREETING_BYTES = 1 << 20
MOST_STRANGERS = 256  # connections that have yet to greet. The oldest makes room
RETRY_SECONDS, ATTEMPT_SECONDS = 0.1, 5.0
LEAST_SILENCE_SECONDS, MOST_SILENCE_SECONDS = 2.0, 86400.0  # TCP's probes come in whole seconds


@dataclass
class Link:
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
        return f"The engine stopped: {self} is down, or the link to it is cut ({fault.strerror})."


class Door(Generic[T]):
    """Host 0's port. Whoever connects to it and does not greet with a `T` holds nobody up, and is dropped."""

    def __init__(self, name: str, port: int, decode: Callable[[bytearray], T]) -> None:
        self._listener = listen(name, port)
        self._listener.setblocking(False)
        self.address = Address(*self._listener.getsockname()[:2])
        self._decode = decode
        self._strangers: list[Channel] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def arrival(self, seconds: float) -> tuple[Channel, T] | None:
        """The next connection that greets within `seconds`, with what it has said."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(left)[:1]:  # serving one may close another
                if key.data is None:
                    self._admit()
                elif (message := self._hear(key.data)) is not None:
                    return key.data, message
        return None

    def close(self) -> None:
        self._selector.close()
        for end in (self._listener, *(stranger.socket for stranger in self._strangers)):
            end.close()

    def _admit(self) -> None:
        with suppress(OSError):  # it has left already
            stranger = _channel(*self._listener.accept())
            self._selector.register(stranger.socket, selectors.EVENT_READ, stranger)
            self._strangers.append(stranger)
        if len(self._strangers) > MOST_STRANGERS:
            self._release(self._strangers[0]).close()

    def _hear(self, stranger: Channel) -> T | None:
        with suppress(EOFError, ValueError, RecursionError, msgspec.DecodeError):
            if (body := stranger.receive(0, MOST_GREETING_BYTES)) is None:
                return None
            if body.startswith(GREETING):
                message = self._decode(body[len(GREETING) :])
                self._release(stranger)
                return message
        self._release(stranger).close()
        return None

    def _release(self, stranger: Channel) -> socket.socket:
        self._strangers.remove(stranger)
        self._selector.unregister(stranger.socket)
        return stranger.socket


def listen(name: str, port: int) -> socket.socket:
    """On that one address. Port 0 takes a free one."""
    try:
        family, *_, address = min(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        foreign = isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL
        remedy = "If this is not host 0, give its --node-rank." if foreign else "Choose another --dist-init-addr."
        raise InputError(f"Host 0 cannot listen on {Address(name, port)}: {error}. {remedy}") from None
    if ipaddress.ip_address(address[0]).is_loopback and name not in (address[0], "localhost"):
        logger.warning(
            "Here %s means %s, which no other machine can reach. Give host 0's IP address.", name, address[0]
        )
    return listener


def call(name: str, port: Callable[[], int | None], message: object, patience: float) -> Channel:
    """Connect to host 0, which may have yet to start, and greet it with `message`."""
    deadline, cause = time.monotonic() + patience, f"{name} has named no port"
    while time.monotonic() < deadline:
        if number := port():
            try:
                end = socket.create_connection((name, number), ATTEMPT_SECONDS)
                if end.getsockname() != end.getpeername():  # TCP can connect a socket to itself while nobody listens
                    channel = _channel(end, end.getpeername())
                    channel.send(frame(message, GREETING))
                    return channel
                end.close()
            except (OSError, UnicodeError) as error:
                cause = f"{Address(name, number)} gives {error}"
        time.sleep(RETRY_SECONDS)
    raise EngineError(
        f"Host 0 could not be reached for {patience:g} s: {cause}. "
        "Check that it runs with the same --dist-init-addr, and that no firewall is between."
    )


def _channel(end: socket.socket, peer: tuple[str, int]) -> Channel:
    end.setblocking(True)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(end, peer[0])
