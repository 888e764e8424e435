"""Each rank posts the exchange at which it stands, where its supervisor can read it even if the rank is stuck."""

import mmap
import os
from io import FileIO

STATUS_BYTES = 256  # a state byte, then a label that ends in a zero. csrc/exchange_mailbox.cpp writes the same
FRESH, WAITING, PAST, UNKNOWN = range(4)


class RankStatus:
    """One rank's place on the board."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory

    def wait_at(self, label: str) -> None:
        entry = bytes([WAITING]) + label.encode()[: STATUS_BYTES - 2] + b"\0"
        self.memory[: len(entry)] = entry

    def go_on(self) -> None:
        self.memory[0] = PAST

    def __str__(self) -> str:
        state, label = self.memory[0], bytes(self.memory[1:]).partition(b"\0")[0].decode(errors="replace")
        if state in (FRESH, UNKNOWN):
            return "before its first exchange" if state == FRESH else "on a host that does not answer"
        return f"waiting at {label}" if state == WAITING else f"last seen at {label}"


class StatusTable:
    def __init__(self, file: int, ranks: int) -> None:
        """Map an anonymous file, which the caller may then close."""
        os.ftruncate(file, ranks * STATUS_BYTES)
        self._memory = memoryview(mmap.mmap(file, ranks * STATUS_BYTES))

    @classmethod
    def create(cls, ranks: int) -> "StatusTable":
        """A board for this process and those that it forks."""
        with FileIO(os.memfd_create("seamline-board")) as file:
            return cls(file.fileno(), ranks)

    def rank_status(self, rank: int) -> RankStatus:
        return RankStatus(self.part(range(rank, rank + 1)))

    def part(self, ranks: range) -> memoryview:
        return self._memory[ranks.start * STATUS_BYTES : ranks.stop * STATUS_BYTES]

    def forget(self, ranks: range) -> None:
        """For the ranks of another host, until it sends its part."""
        self.part(ranks)[::STATUS_BYTES] = bytes([UNKNOWN] * len(ranks))
