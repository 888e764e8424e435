"""Gives every row of a step its home rank. All ranks compute the same homes from the same descriptor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from seamline.executor.descriptor import Segment
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import SampleRequest
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.shards import share

_PER_ROW_COLUMNS = ("tokens", "positions", "slots", "first_page", "states", "adapters", "segments")


class SampledRow(NamedTuple):
    """A row that needs logits."""

    row: int
    reply_index: int  # among all the replies of the step
    request: SampleRequest


class TappedRow(NamedTuple):
    """A row of the residual that is sent back."""

    row: int
    reply_index: int
    tap: int


@dataclass
class Homes:
    """The rows of one microbatch over all DP groups, in home order: rank 0's rows, then rank 1's, and so on."""

    edges: list[int] = field(default_factory=lambda: [0])  # rank r is home to rows edges[r] to edges[r + 1]
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # in the KV cache
    first_page: list[int] = field(default_factory=list)  # where its request's pages begin in its group's list
    states: list[int] = field(default_factory=list)  # its request's slot for recurrent state
    adapters: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    token_order: list[int] = field(default_factory=list)  # each row's place among its group's rows in token order
    pages: list[list[int]] = field(default_factory=list)  # for each DP group, its requests' pages end to end
    sampled: list[SampledRow] = field(default_factory=list)
    tapped: list[TappedRow] = field(default_factory=list)


def batch_of(segments: Sequence[Segment], layout: Layout) -> BatchKind:
    """The kind of batch that one DP group's segments make."""
    if BatchKind.CP_PREFILL in layout.batches and any(len(segment.tokens) > 1 for segment in segments):
        return BatchKind.CP_PREFILL
    return BatchKind.WHOLE


def find_homes(groups: Sequence[Sequence[Segment]], layout: Layout, microbatches: int = 1) -> list[Homes]:
    """Cut each DP group's rows into microbatches, and each of those over the group's ranks."""
    all_homes = [Homes() for _ in range(microbatches)]
    num_replies = 0
    for segments in groups:
        group_rows = _GroupRows(segments, num_replies)
        num_replies = group_rows.next_reply_index
        is_cp_prefill = batch_of(segments, layout) is BatchKind.CP_PREFILL
        for index, homes in enumerate(all_homes):
            microbatch = share(len(group_rows.tokens), microbatches, index)
            # The rows go in shares to the CP ranks, or as one share to the whole group. Each share's ranks split it.
            cp_shares = _deal(microbatch, group_rows.first_page, layout) if is_cp_prefill else [microbatch]
            ranks_per_share = layout.dp_group_ranks // len(cp_shares)
            for rows in cp_shares:
                group_rows.append_to(homes, rows, microbatch.start)
                start = homes.edges[-1]
                for rank in range(ranks_per_share):
                    homes.edges.append(start + share(len(rows), ranks_per_share, rank).stop)
            homes.pages.append(group_rows.pages)
    return all_homes


class _GroupRows:
    """One DP group's rows in token order. Its lists mean what those of `Homes` do."""

    def __init__(self, segments: Sequence[Segment], first_reply_index: int) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.first_page: list[int] = []
        self.states: list[int] = []
        self.adapters: list[int] = []
        self.segments: list[Segment] = []
        self.pages: list[int] = []
        self.next_reply_index = first_reply_index
        self._samples: dict[int, tuple[int, SampleRequest]] = {}  # by row, with the index of the reply
        self._taps: dict[int, list[tuple[int, int]]] = {}  # by row, each tap after the index of its reply

        for segment in segments:
            self._number_replies(segment)
            count, pages = len(segment.tokens), segment.pages
            positions = range(segment.start, segment.start + count)
            self.tokens += segment.tokens
            self.positions += positions
            self.slots += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
            self.first_page += [len(self.pages)] * count
            self.states += [segment.state_slot] * count
            self.adapters += [segment.adapter] * count
            self.segments += [segment] * count
            self.pages += pages

    def _number_replies(self, segment: Segment) -> None:
        """Samples come first, and then taps. The segment's rows come next."""
        first_row = len(self.tokens)
        for request in segment.sample_requests:
            row = first_row + request.position - segment.start
            self._samples[row] = self.next_reply_index, request
            self.next_reply_index += 1
        for tap in segment.taps:
            for row in range(first_row, first_row + len(segment.tokens)):
                self._taps.setdefault(row, []).append((self.next_reply_index, tap))
                self.next_reply_index += 1

    def append_to(self, homes: Homes, rows: Sequence[int], microbatch_start: int) -> None:
        samples, taps = self._samples, self._taps
        for home_row, row in enumerate(rows, start=len(homes.tokens)):
            if row in samples:
                homes.sampled.append(SampledRow(home_row, *samples[row]))
        if taps:
            for home_row, row in enumerate(rows, start=len(homes.tokens)):
                for reply_index, tap in taps.get(row, ()):
                    homes.tapped.append(TappedRow(home_row, reply_index, tap))
        homes.token_order += [row - microbatch_start for row in rows]
        for column in _PER_ROW_COLUMNS:
            values = getattr(self, column)
            getattr(homes, column).extend(map(values.__getitem__, rows))  # faster than a comprehension


def _deal(rows: range, request_of_row: list[int], layout: Layout) -> Sequence[Sequence[int]]:
    """Each CP rank's rows. Later tokens attend to more keys, so both strategies give every rank early and late ones."""
    cp_size = layout.attn_cp_size
    if layout.cp_strategy == "interleave":
        return [rows[rank::cp_size] for rank in range(cp_size)]

    # Zigzag cuts each request into 2 * cp_size chunks, and pairs the nth from the start with the nth from the end.
    starts = [row for row in rows if row == rows.start or request_of_row[row] != request_of_row[row - 1]]
    num_chunks = 2 * cp_size
    dealt: list[list[int]] = [[] for _ in range(cp_size)]
    for request, (start, stop) in enumerate(pairwise([*starts, rows.stop])):
        for pair in range(cp_size):
            # Shifting the ranks by one for each request spreads the single rows of decoding requests.
            rank = (pair + request) % cp_size
            for chunk in (pair, num_chunks - 1 - pair):
                offsets = share(stop - start, num_chunks, chunk)
                dealt[rank] += range(start + offsets.start, start + offsets.stop)
    return dealt
