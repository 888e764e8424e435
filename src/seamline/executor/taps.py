"""Copies the rows of the complete residual that a step's segments ask for: hidden states, or every stage's result."""

from collections.abc import Sequence
from enum import IntEnum

from seamline.executor.descriptor import FINAL, Segment
from seamline.executor.homes import Homes
from seamline.kernels.operands import Rows


class Tapping(IntEnum):
    """Where a recording can be tapped. Each place costs a call to Python, so a step has no more than it needs."""

    NONE = 0
    LAYERS = 1
    STAGES = 2


def tapping_of(segments: Sequence[Segment]) -> Tapping:
    needs = (Tapping.STAGES if tap < FINAL else Tapping.LAYERS for segment in segments for tap in segment.taps)
    return max(needs, default=Tapping.NONE)


class Taps:
    """Of one lane of one rank."""

    def __init__(self) -> None:
        self._asked: dict[int, list[tuple[int, int]]] = {}  # by tap: rows of the residual, and places in the answer
        self.answers: list[tuple[int, bytes]] = []

    def begin(self, homes: Homes, rank: int, span: int) -> None:
        """`rank` counts within the pipeline part, and its residual has the rows of its block of `span` ranks."""
        first = rank - rank % span
        held, home = range(homes.edges[first], homes.edges[first + span]), range(*homes.edges[rank : rank + 2])
        self._asked, self.answers = {}, []
        for row, answer, tap in homes.tapped:
            if row in (held if tap < FINAL else home):
                self._asked.setdefault(tap, []).append((row - held.start, answer))

    def copy(self, tap: int, complete: Rows) -> None:
        if asked := self._asked.get(tap):
            first, last = asked[0][0], asked[-1][0]
            rows = complete.data[first : last + 1].cpu().numpy()
            self.answers += [(answer, rows[row - first].tobytes()) for row, answer in asked]
