"""How the TCP connections between hosts are made: host 0's port, and a call to it."""

import errno
import ipaddress
import logging
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from seamline.engine.cluster.handshake import MOST_HANDSHAKE_BYTES, Handshake, Proofs
from seamline.engine.preparation.hosts import Address
from seamline.engine.ranks.channel import Channel, frame, raw_frame
from seamline.engine.ranks.encryption import EncryptedRecords
from seamline.engine.settings import CLUSTER_KEY_VARIABLE
from seamline.errors import EngineError, InputError

logger = logging.getLogger("seamline")

T = TypeVar("T")

MOST_FIRST_MESSAGE_BYTES = 1 << 20
MOST_STRANGERS = 256  # connections that have yet to prove the key. The oldest makes room
MOST_REFUSALS_LOGGED = 16
RETRY_SECONDS, ATTEMPT_SECONDS = 0.1, 5.0


@dataclass(eq=False)
class _PendingConnection:
    channel: Channel  # it has records once the visitor has proved the key
    proofs: Proofs | None = None  # once it has greeted


class Listener(Generic[T]):
    """Host 0's port. Whoever does not prove the key and then send a `T` learns nothing, and holds nobody up."""

    def __init__(self, name: str, port: int, key: bytes, decode: Callable[[bytearray], T]) -> None:
        self._listener = listen(name, port)
        self._listener.setblocking(False)
        self.address = Address(*self._listener.getsockname()[:2])
        self.refused: list[str] = []  # the first addresses from which a wrong proof came
        self._key, self._decode = key, decode
        self._visitors: list[_PendingConnection] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def arrival(self, seconds: float) -> tuple[Channel, T] | None:
        """The next connection that gets so far within `seconds`, with what it has said."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(left)[:1]:  # serving one may close another
                if key.data is None:
                    self._admit()
                elif (message := self._hear(key.data)) is not None:
                    return self._release(key.data), message
        return None

    def close(self) -> None:
        self._selector.close()
        for end in (self._listener, *(visitor.channel.socket for visitor in self._visitors)):
            end.close()

    def _admit(self) -> None:
        with suppress(OSError):  # it has left already
            visitor = _PendingConnection(_channel(*self._listener.accept()))
            self._selector.register(visitor.channel.socket, selectors.EVENT_READ, visitor)
            self._visitors.append(visitor)
        strangers = [visitor for visitor in self._visitors if not visitor.channel.records]
        if len(strangers) > MOST_STRANGERS:
            self._release(strangers[0]).socket.close()

    def _hear(self, visitor: _PendingConnection) -> T | None:
        channel = visitor.channel
        try:
            body = channel.receive(0, MOST_FIRST_MESSAGE_BYTES if channel.records else MOST_HANDSHAKE_BYTES)
            if body is not None and channel.records:
                return self._decode(body)
            if body is not None:
                self._shake_hands(visitor, bytes(body))
        except (EOFError, ValueError, RecursionError, msgspec.DecodeError):
            self._release(visitor).socket.close()
        return None

    def _shake_hands(self, visitor: _PendingConnection, message: bytes) -> None:
        channel = visitor.channel
        if visitor.proofs is None:
            handshake = Handshake(self._key, calling=False)
            visitor.proofs = handshake.proofs(message)
            channel.send(raw_frame(handshake.greeting))
        elif visitor.proofs.accept(message):
            channel.send(raw_frame(visitor.proofs.ours))
            channel.records = EncryptedRecords(visitor.proofs.session)
        else:
            if channel.peer not in self.refused and len(self.refused) < MOST_REFUSALS_LOGGED:
                self.refused.append(channel.peer)
                logger.warning("A process at %s was refused, since it does not know the cluster's key.", channel.peer)
            channel.send(raw_frame(b""))
            raise ValueError("a wrong proof")

    def _release(self, visitor: _PendingConnection) -> Channel:
        self._visitors.remove(visitor)
        self._selector.unregister(visitor.channel.socket)
        return visitor.channel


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


def connect(name: str, port: Callable[[], int | None], key: bytes, message: object, patience: float) -> Channel:
    """Connect to host 0, which may have yet to start. Send it `message` once both have proved the key."""
    deadline, cause = time.monotonic() + patience, f"{name} has named no port"
    while time.monotonic() < deadline:
        if number := port():
            address = Address(name, number)
            try:
                with ExitStack() as unless_proved:
                    end = unless_proved.enter_context(socket.create_connection((name, number), ATTEMPT_SECONDS))
                    if end.getsockname() != end.getpeername():  # TCP can connect a socket to itself if nobody listens
                        channel = _channel(end, end.getpeername())
                        _prove(channel, key, address, deadline)
                        channel.send(frame(message))
                        unless_proved.pop_all()
                        return channel
            except (OSError, UnicodeError) as error:
                cause = f"{address} gives {error}"
            except EOFError:
                cause = f"{address} hangs up, as another version of Seamline would"
        time.sleep(RETRY_SECONDS)
    raise EngineError(
        f"Host 0 could not be reached for {patience:g} s: {cause}. "
        "Check that it runs with the same --dist-init-addr, and that no firewall is between."
    )


def _prove(channel: Channel, key: bytes, address: Address, deadline: float) -> None:
    def exchange(message: bytes) -> bytes:
        channel.send(raw_frame(message))
        if (answer := channel.receive(deadline - time.monotonic(), MOST_HANDSHAKE_BYTES)) is None:
            raise TimeoutError("no answer")
        return bytes(answer)

    handshake = Handshake(key, calling=True)
    try:
        proofs = handshake.proofs(exchange(handshake.greeting))
        proved = proofs.accept(exchange(proofs.ours))
    except ValueError:
        raise EngineError(
            f"What listens at {address} does not answer as Seamline does. Check --dist-init-addr."
        ) from None
    if not proved:
        raise InputError(
            f"This host and the process at {address} do not have the same cluster key. "
            f"Give every host the same {CLUSTER_KEY_VARIABLE} or --cluster-key."
        )
    channel.records = EncryptedRecords(proofs.session)


def _channel(end: socket.socket, peer: tuple[str, int]) -> Channel:
    end.setblocking(True)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(end, peer[0])
