"""Gives every row of a step its home rank. All ranks compute the same homes from the same descriptor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seamline.executor.descriptor import Segment
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import SampleRequest
from seamline.planning.layout import Batch, Layout
from seamline.planning.shards import share


class Wanted(NamedTuple):
    row: int
    answer: int  # its place in the descriptor's answer
    draw: SampleRequest


class Tapped(NamedTuple):
    row: int
    answer: int
    tap: int


@dataclass
class Homes:
    """The rows of one microbatch over all DP groups. Every list of rows is home-major."""

    edges: list[int] = field(default_factory=lambda: [0])  # rank r is home to rows edges[r] to edges[r + 1]
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    first_page: list[int] = field(default_factory=list)  # in its group's list of pages
    states: list[int] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    token_order: list[int] = field(default_factory=list)  # each row's place among its group's rows in token order
    pages: list[list[int]] = field(default_factory=list)  # for each DP group
    wanted: list[Wanted] = field(default_factory=list)
    tapped: list[Tapped] = field(default_factory=list)


def batch_of(segments: Sequence[Segment], layout: Layout) -> Batch:
    dealt = Batch.CP_PREFILL in layout.batches and any(len(segment.tokens) > 1 for segment in segments)
    return Batch.CP_PREFILL if dealt else Batch.WHOLE


def find_homes(groups: Sequence[Sequence[Segment]], layout: Layout, microbatches: int = 1) -> list[Homes]:
    """Cut each DP group's rows into microbatches, and each of those over the group's ranks."""
    all_homes = [Homes() for _ in range(microbatches)]
    answers = 0
    for segments in groups:
        rows = _GroupRows(segments, answers)
        answers = rows.next_answer
        dealt = batch_of(segments, layout) is Batch.CP_PREFILL
        for index, homes in enumerate(all_homes):
            own = share(len(rows.tokens), microbatches, index)
            hands = _deal(own, rows.first_page, layout) if dealt else [own]
            ranks = layout.dp_group_ranks // len(hands)
            for hand in hands:
                rows.append_to(homes, hand, own.start)
                first = homes.edges[-1]
                homes.edges += [first + share(len(hand), ranks, rank).stop for rank in range(ranks)]
            homes.pages.append(rows.pages)
    return all_homes


class _GroupRows:
    """One DP group's rows in token order."""

    def __init__(self, segments: Sequence[Segment], first_answer: int) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.first_page: list[int] = []
        self.states: list[int] = []
        self.adapters: list[int] = []
        self.segments: list[Segment] = []
        self.pages: list[int] = []
        self.draws: dict[int, tuple[int, SampleRequest]] = {}
        self.taps: dict[int, list[tuple[int, int]]] = {}
        self.next_answer = first_answer
        for segment in segments:
            count, pages = len(segment.tokens), segment.pages
            self._note_questions(segment)
            positions = range(segment.start, segment.start + count)
            self.tokens += segment.tokens
            self.positions += positions
            self.slots += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
            self.first_page += [len(self.pages)] * count
            self.states += [segment.state] * count
            self.adapters += [segment.adapter] * count
            self.segments += [segment] * count
            self.pages += pages

    def _note_questions(self, segment: Segment) -> None:
        first_row = len(self.tokens)
        for draw in segment.draws:
            self.draws[first_row + draw.position - segment.start] = self.next_answer, draw
            self.next_answer += 1
        for tap in segment.taps:
            for row in range(first_row, first_row + len(segment.tokens)):
                self.taps.setdefault(row, []).append((self.next_answer, tap))
                self.next_answer += 1

    def append_to(self, homes: Homes, rows: Sequence[int], first_row: int) -> None:
        draws = self.draws
        homes.wanted += [Wanted(at, *draws[row]) for at, row in enumerate(rows, len(homes.tokens)) if row in draws]
        if taps := self.taps:
            places = enumerate(rows, len(homes.tokens))
            homes.tapped += [Tapped(at, *tap) for at, row in places for tap in taps.get(row, ())]
        homes.token_order += [row - first_row for row in rows]
        for column in ("tokens", "positions", "slots", "first_page", "states", "adapters", "segments"):
            getattr(homes, column).extend(map(getattr(self, column).__getitem__, rows))


def _deal(rows: range, sequence_of: list[int], layout: Layout) -> list[Sequence[int]]:
    """Each CP rank's rows. Later tokens attend to more keys, so both strategies give every rank early and late ones."""
    ranks = layout.attn_cp_size
    if layout.cp_strategy == "interleave":
        return [rows[rank::ranks] for rank in range(ranks)]
    starts = [row for row in rows if row == rows.start or sequence_of[row] != sequence_of[row - 1]]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for turn, (start, stop) in enumerate(zip(starts, [*starts[1:], rows.stop], strict=False)):
        for rank in range(ranks):
            for block in (rank, 2 * ranks - 1 - rank):
                # Turning the deal by one for each sequence spreads the single rows of decoding requests.
                hands[(rank + turn) % ranks] += [start + row for row in share(stop - start, 2 * ranks, block)]
    return list(hands)
