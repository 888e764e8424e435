"""Non-blocking I/O on the sockets from host 0's engine process to every rank and every host."""

import select
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from seamline.engine.ranks.channel import Channel, poll_for
from seamline.engine.ranks.messages import Report

_decoder = msgspec.msgpack.Decoder(Report)


@dataclass(frozen=True, slots=True)
class Connection:
    """To a rank, or if `rank` is None to a host.

    A host's connection tells of its processes' deaths. On host 0 it leads to the fork server, and on any other host to
    the engine process there, which forwards what its own fork server says.
    """

    channel: Channel
    host: int
    rank: int | None = None

    def read(self) -> list[Report] | None:
        """Read once. Returns the messages which that completes, or None if the connection has ended."""
        bodies = self.channel.read()
        if bodies is None:
            return None
        return [_decoder.decode(body) for body in bodies]


class RankSockets:
    """A write must never block: a rank that is writing one step's replies does not read the next step meanwhile."""

    def __init__(self, ranks: Sequence[Connection], hosts: Sequence[Connection]) -> None:
        """Both are in the order of their numbers."""
        self._ranks = ranks
        self._hosts = hosts
        self._by_fd = {connection.channel.socket.fileno(): connection for connection in (*ranks, *hosts)}
        self._poll = _poll_for_reading([*ranks, *hosts])
        for connection in self._by_fd.values():
            connection.channel.socket.setblocking(False)

    def send_to_rank(self, rank: int, framed: bytes) -> None:
        """What the socket does not take now is written by `wait`."""
        channel = self._ranks[rank].channel
        if not channel.send(framed):
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def wait(self, seconds: float) -> list[Connection] | None:
        """Wait for any socket, and write what is pending. Returns the readable connections, or None on a timeout."""
        events = poll_for(self._poll, seconds)
        if not events:
            return None
        readable = []
        for fd, event in events:
            connection = self._by_fd[fd]
            if event & select.POLLOUT and connection.channel.flush():
                self._poll.modify(fd, select.POLLIN)
            if event & ~select.POLLOUT:  # data, a hang-up or an error
                readable.append(connection)
        return readable

    def host_messages(self, seconds: float) -> Iterator[tuple[int, Report | None]]:
        """Each message that arrives from a host within `seconds`, with that host. Ranks are not listened to.

        If a connection ends, the last item has None for its message.
        """
        deadline = time.monotonic() + seconds
        poll = _poll_for_reading(self._hosts)
        while events := poll_for(poll, deadline - time.monotonic()):
            for fd, _ in events:
                connection = self._by_fd[fd]
                messages = connection.read()
                if messages is None:
                    yield connection.host, None
                    return
                for message in messages:
                    yield connection.host, message

    def close(self) -> None:
        """Close all but the links to other hosts. Those are the `HostGroup`'s, which has a last message to send."""
        for connection in (*self._ranks, self._hosts[0]):
            connection.channel.socket.close()


def _poll_for_reading(connections: Sequence[Connection]) -> select.poll:
    poll = select.poll()
    for connection in connections:
        poll.register(connection.channel.socket, select.POLLIN)
    return poll
