"""The clients' connections. Each takes an open file, and the process must never run out of those.

So only `most_connections()` are accepted at once, and further clients wait in the kernel's backlog. Three rules keep
that wait short, for /health above all. Requests that generate get a 429 well before the limit, a crowded server keeps
no connection alive, and a full one drops the clients that have gone quiet.
"""

import asyncio
import heapq
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
import msgspec
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from seamline.server.refusals import Refusal

WANTED_FILES = 1 << 16
RESERVED_FILES = 256  # for the ranks, imports, and the processes of grammars and chat templates
BACKLOG = 1 << 16  # the kernel lowers it to net.core.somaxconn
QUIET_SECONDS = 2.0
RETRY_SECONDS = 0.01
DROPPED_A_RETRY = 16


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is for programs that call `select`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_FILES)), hard))


def most_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(files - RESERVED_FILES, files // 4)


def most_open_requests() -> int:
    """Of those that generate. The other connections are for quick replies, such as a 429."""
    return most_connections() * 3 // 4


def crowded_refusal() -> Refusal:
    message = "The server has as many clients as its limit of open files allows. Try again, or raise its ulimit -n."
    return Refusal(429, message, headers={"Retry-After": "1"})


class Connection(H11Protocol):
    """uvicorn's, with a deadline for a request's headers. With httptools it would not limit their size either."""

    def __init__(self, header_seconds: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.active_at = time.monotonic()
        self._header_seconds = header_seconds
        self._overdue: asyncio.TimerHandle | None = None

    @property
    def awaits_client(self) -> bool:
        """Whether it is between requests, or has only part of one."""
        unanswered = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        return unanswered and self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.transport.is_closing()

    def turn_away(self) -> None:
        """A client that was about to send its request reads this as the reply."""
        body = msgspec.json.encode(crowded_refusal().body)
        head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\nretry-after: 1\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers(True)

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        super().data_received(data)
        self._time_headers(self.conn.their_state is h11.IDLE)

    def on_response_complete(self) -> None:
        self.active_at = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._time_headers(False)
        super().connection_lost(exc)

    def _time_headers(self, awaited: bool) -> None:
        if awaited and not self._overdue:
            self._overdue = self.loop.call_later(self._header_seconds, self.transport.close)
        elif self._overdue and not awaited:
            self._overdue.cancel()
            self._overdue = None


class Acceptor:
    """In place of the event loop's own, which accepts until no file is left, and then drops clients."""

    def __init__(self, connections: set[Any], connect: Callable[[], Connection]) -> None:
        """A `Connection` is in `connections` for as long as it is open."""
        self._connections: set[Connection] = connections
        self._connect = connect
        self._opening: set[asyncio.Task[None]] = set()
        self._most = most_connections()

    def closing_when_crowded(self, app: ASGIApp) -> ASGIApp:
        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def mark_and_send(message: Message) -> None:
                if message["type"] == "http.response.start" and len(self._connections) > self._most // 2:
                    MutableHeaders(scope=message)["connection"] = "close"
                await send(message)

            await app(scope, receive, mark_and_send)

        return wrapped

    async def run(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        try:
            while True:
                await _readable(listener)
                if not self._accept_waiting(listener):
                    await self._make_room()
        finally:
            await asyncio.gather(*self._opening)

    def _accept_waiting(self, listener: socket.socket) -> int:
        """Returns how many there was room for."""
        room = max(self._most - len(self._connections) - len(self._opening), 0)
        for accepted in range(room):
            try:
                client, _ = listener.accept()
            except OSError:  # nobody waits, or something else has taken the files
                return accepted
            self._opening.add(task := asyncio.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)
        return room

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # it has left already
            await asyncio.get_running_loop().connect_accepted_socket(self._connect, client)

    async def _make_room(self) -> None:
        cutoff = time.monotonic() - QUIET_SECONDS
        await asyncio.sleep(RETRY_SECONDS)  # whatever had arrived by then has now been read
        quiet = [one for one in self._connections if one.active_at < cutoff and one.awaits_client]
        for connection in heapq.nsmallest(DROPPED_A_RETRY, quiet, key=lambda one: one.active_at):
            connection.turn_away()


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener.fileno())
