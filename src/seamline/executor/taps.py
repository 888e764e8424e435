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
    tapping = Tapping.NONE
    for segment in segments:
        for tap in segment.taps:
            if _is_after_stage(tap):
                return Tapping.STAGES
            tapping = Tapping.LAYERS
    return tapping


def _is_after_stage(tap: int) -> bool:
    return tap < FINAL


class Taps:
    """Collects the tapped rows of one lane of one rank."""

    def __init__(self) -> None:
        self._wanted: dict[int, list[tuple[int, int]]] = {}  # by tap: rows of the residual, with their replies' indices
        self.answers: list[tuple[int, bytes]] = []

    def begin(self, homes: Homes, rank: int, span: int) -> None:
        """`rank` counts within the pipeline part, and its residual has the rows of its block of `span` ranks."""
        first_rank = rank - rank % span
        held_rows = range(homes.edges[first_rank], homes.edges[first_rank + span])
        home_rows = range(homes.edges[rank], homes.edges[rank + 1])
        self._wanted = {}
        self.answers = []
        for row, reply_index, tap in homes.tapped:
            answered_here = held_rows if _is_after_stage(tap) else home_rows
            if row in answered_here:
                self._wanted.setdefault(tap, []).append((row - held_rows.start, reply_index))

    def copy(self, tap: int, residual: Rows) -> None:
        """The op at a tap. The wanted rows ascend, and leave the device in one copy."""
        wanted = self._wanted.get(tap)
        if not wanted:
            return
        first_row, _ = wanted[0]
        last_row, _ = wanted[-1]
        rows = residual.data[first_row : last_row + 1].cpu().numpy()
        for row, reply_index in wanted:
            self.answers.append((reply_index, rows[row - first_row].tobytes()))
