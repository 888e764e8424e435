"""Each rank writes which exchange it is at to shared memory, so its supervisor can tell even if it is stuck."""

import mmap
import os
from io import FileIO

STATUS_BYTES = 256  # a state byte, then a label that ends in a zero. csrc/exchange/mailbox.cpp writes the same
FRESH, WAITING, PAST, UNKNOWN = range(4)


class RankStatus:
    """One rank's entry in the table."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory

    def wait_at(self, label: str) -> None:
        entry = bytes([WAITING]) + label.encode()[: STATUS_BYTES - 2] + b"\0"
        self.memory[: len(entry)] = entry

    def go_on(self) -> None:
        self.memory[0] = PAST

    def __str__(self) -> str:
        state = self.memory[0]
        if state == FRESH:
            return "before its first exchange"
        if state == UNKNOWN:
            return "on a host that does not answer"
        encoded_label, _, _ = bytes(self.memory[1:]).partition(b"\0")
        label = encoded_label.decode(errors="replace")
        return f"waiting at {label}" if state == WAITING else f"last seen at {label}"


class StatusTable:
    def __init__(self, file: int, ranks: int) -> None:
        """Map an anonymous file, which the caller may then close."""
        os.ftruncate(file, ranks * STATUS_BYTES)
        self._memory = memoryview(mmap.mmap(file, ranks * STATUS_BYTES))

    @classmethod
    def create(cls, ranks: int) -> "StatusTable":
        """A table for this process and those that it forks."""
        with FileIO(os.memfd_create("seamline-status")) as file:
            return cls(file.fileno(), ranks)

    def rank_status(self, rank: int) -> RankStatus:
        return RankStatus(self.part(range(rank, rank + 1)))

    def part(self, ranks: range) -> memoryview:
        """The entries of those ranks, as one host sends them to another."""
        return self._memory[ranks.start * STATUS_BYTES : ranks.stop * STATUS_BYTES]

    def forget(self, ranks: range) -> None:
        """Mark the ranks of another host as unknown, until it sends their entries."""
        self.part(ranks)[::STATUS_BYTES] = bytes([UNKNOWN] * len(ranks))
