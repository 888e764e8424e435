"""The socket between the front process and a rank, the ranks' parent or another host, and what travels on it."""

import math
import select
import socket
import struct
import time
import traceback
from collections.abc import Iterator

import msgspec

from seamline.engine.ranks.encryption import EncryptedRecords
from seamline.errors import EngineError, InputError
from seamline.executor.descriptor import Reply

_LENGTH = struct.Struct("<Q")  # a step with hidden states or images can pass 4 GiB
_CHUNK_BYTES = 1 << 16  # small enough that the allocator serves it without a system call
LONGEST_POLL_SECONDS = 3600.0


class LoadProgress(msgspec.Struct, array_like=True, tag=0):
    fraction: float


class Ready(msgspec.Struct, array_like=True, tag=1):
    pass


class StepOutput(msgspec.Struct, array_like=True, tag=2):
    answer: list[tuple[int, Reply]]  # each with its index among the step's replies


class Failed(msgspec.Struct, array_like=True, tag=3):
    kind: str  # the name of the exception's class
    message: str
    trace: str


class Exited(msgspec.Struct, array_like=True, tag=4):
    """From the ranks' parent, on the first of them to end."""

    rank: int | None  # None for the parent itself, whose host then says so
    status: int  # negative for a signal


class StatusReply(msgspec.Struct, array_like=True, tag=5):
    """A host's part of the board, in answer to a `StatusRequest`."""

    memory: bytes


class Signalled(msgspec.Struct, array_like=True, tag=6):
    """From a host that has got SIGTERM or SIGINT, and now waits for host 0 to end."""

    name: str


Report = LoadProgress | Ready | StepOutput | Failed | Exited | StatusReply | Signalled


class StatusRequest(msgspec.Struct, tag=True):
    pass


class HostExit(msgspec.Struct, tag=True):
    """A host's last word to another."""

    failure: str | None = None
    bad_input: bool = False

    @classmethod
    def by(cls, error: BaseException) -> "HostExit":
        own = isinstance(error, (InputError, EngineError))
        return cls(str(error) if own else f"It was ended by {error!r}.", isinstance(error, InputError))

    def error(self, sender: object) -> Exception:
        return (InputError if self.bad_input else EngineError)(f"From {sender}: {self.failure}")


def frame(message: object) -> bytes:
    return raw_frame(msgspec.msgpack.encode(message))


def raw_frame(body: bytes | bytearray) -> bytes:
    return _LENGTH.pack(len(body)) + body


def wait(poll: "select.poll", seconds: float) -> list[tuple[int, int]]:
    """`poll` for any number of seconds. A very long wait ends early."""
    return poll.poll(1000 * min(max(seconds, 0), LONGEST_POLL_SECONDS))


class Channel:
    """Frames over a stream socket, which may be blocking or not."""

    def __init__(self, end: socket.socket, peer: str = "") -> None:
        self.socket = end
        self.peer = peer  # its address, if the other end is on a network
        self.fault: OSError | None = None  # what broke the connection, unless it was simply closed
        self.records: EncryptedRecords | None = None  # between hosts, once both ends have proved the cluster's key
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def send(self, framed: bytes) -> bool:
        """Queue a frame, and `flush`."""
        self._outgoing += self.sealed(framed)
        return self.flush()

    def sealed(self, framed: bytes) -> bytes | bytearray:
        """A frame as it travels. It must be the next thing that is sent."""
        return self.records.seal(framed) if self.records else framed

    def flush(self) -> bool:
        """Write what the socket will take, and say whether that was all. A closed end is left for `read` to find."""
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return False
        except OSError as error:
            self.fault = self.fault or error
            self._outgoing.clear()
        return True

    def read(self, most_bytes: int = _CHUNK_BYTES) -> list[bytearray] | None:
        """Read once. Returns the frames which that completes, or None if the other end has closed."""
        try:
            chunk = self.socket.recv(most_bytes)
            plain = self.records.open(chunk) if self.records else chunk
        except OSError as error:
            self.fault = self.fault or error
            return None
        if not chunk:
            return None
        incoming, frames = self._incoming, []
        incoming += plain
        while len(incoming) >= _LENGTH.size and len(incoming) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(incoming)[0]
        ):
            frames.append(incoming[_LENGTH.size : end])
            del incoming[:end]
        return frames

    def receive(self, seconds: float = math.inf, most_bytes: float = math.inf) -> bytearray | None:
        """One frame, or None after `seconds`. What follows it stays in the socket.

        Raises EOFError if the other end has closed, and ValueError for a frame of more than `most_bytes`.
        """
        readable, deadline = select.poll(), time.monotonic() + seconds
        readable.register(self.socket, select.POLLIN)
        while True:
            length = _LENGTH.unpack_from(self._incoming)[0] if len(self._incoming) >= _LENGTH.size else 0
            if length > most_bytes:
                raise ValueError(f"a frame of {length} bytes")
            if wait(readable, deadline - time.monotonic()):
                # A frame ends with a record, so reading either to its end takes nothing of the next frame.
                missing = self.records.missing_bytes if self.records else _LENGTH.size + length - len(self._incoming)
                if (frames := self.read(min(missing, _CHUNK_BYTES))) is None:
                    raise EOFError
                if frames:
                    return frames[0]
            elif time.monotonic() >= deadline:
                return None

    def frames(self) -> Iterator[bytearray]:
        """All frames until the other end closes. The socket must be a blocking one."""
        while (frames := self.read()) is not None:
            yield from frames

    def fail(self, error: Exception) -> None:
        """Tell the front, and stay until it ends us. To leave would make others fail too, and blur the cause."""
        self.send(frame(Failed(type(error).__name__, str(error), "".join(traceback.format_exception(error)))))
        for _ in self.frames():
            pass
