"""The tables through which recorded ops learn each step's counts, positions, pages and input embeddings.

Asking for a table while tracing creates it, and `fill` then writes every table that was ever asked for. A set of
rows with a bucket has the bucket's capacity, and its tables may lie on any device.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from seamline.executor.buckets import Bucket
from seamline.executor.descriptor import Segment
from seamline.executor.homes import Homes, Wanted
from seamline.kernels.operands import PAGE_TOKENS, Context, Recurrence, Rows
from seamline.kernels.upload import upload
from seamline.planning.layout import Layout
from seamline.planning.placement import Group

Source = TypeVar("Source")


class RowSet(ABC, Generic[Source]):
    """A set of rows with homes, as one rank sees it."""

    def __init__(self, rank: int, bucket: Bucket | None, device: str) -> None:
        self.rank, self._bucket, self._device = rank, bucket, torch.device(device)
        self._tables: dict[Hashable, Tensor] = {}
        self._fillers: list[tuple[Any, Callable[[Source], Any]]] = []

    @abstractmethod
    def capacity(self, span: int) -> int:
        """The most rows that this rank's block of `span` ranks can be home to."""

    @abstractmethod
    def all_edges(self, source: Source) -> list[int]:
        """Where each rank's home rows begin, over the whole pipeline part."""

    @abstractmethod
    def adapters(self, span: int) -> Tensor:
        """The adapter of each row of this rank's block of `span` ranks."""

    def edges(self, span: int) -> Tensor:
        """Where each member's home rows begin in a buffer on this rank's block of `span` ranks, and where they end."""
        block = Group(span).of(self.rank)

        def within(source: Source) -> list[int]:
            edges = self.all_edges(source)[block.start : block.stop + 1]
            return [edge - edges[0] for edge in edges]

        return self._table(("edges", span), span + 1, within)

    def count(self, span: int) -> Tensor:
        return self.edges(span)[span]

    def offset(self, span: int, within: int) -> Tensor:
        """Where the rows of this rank's block of `span` ranks begin among those of its block of `within`."""
        return self.edges(within)[self.rank % within // span * span]

    def fill(self, source: Source) -> None:
        if not self._bucket:
            for array, compute in self._fillers:
                values = compute(source)
                array[: len(values)] = values
            return
        arrays = [
            np.asarray(compute(source), np.float32 if table.is_floating_point() else np.int32)
            for table, compute in self._fillers
        ]
        parts = upload(arrays, self._device)
        starts = [table.view(-1)[: len(part)] for (table, _), part in zip(self._fillers, parts, strict=True)]
        torch._foreach_copy_(starts, parts)

    def _table(self, key: Hashable, size: int, compute: Callable[[Source], Any], width: int | None = None) -> Tensor:
        """Int32 [size], or with a width, float32 [size, width]."""
        if key not in self._tables:
            with self._device:
                table = torch.zeros(size, dtype=torch.int32) if width is None else torch.empty(size, width)
            self._tables[key] = table
            self._fillers.append((table if self._bucket else table.numpy(), compute))
        return self._tables[key]


class AllRows(RowSet[Homes]):
    """Every row of a microbatch."""

    def __init__(
        self,
        layout: Layout,
        rank: int,
        group_rows: int,
        group_pages: int,
        bucket: Bucket | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(rank, bucket, device)
        self._layout, self._group_rows, self._group_pages = layout, group_rows, group_pages

    def padded(self, bucket: Bucket, device: str) -> "AllRows":
        requests = self._layout.lanes * self._layout.dp_group_ranks * bucket.home_rows
        pages = min(self._group_pages, requests * bucket.reach // PAGE_TOKENS)
        return AllRows(self._layout, self.rank, self._group_rows, pages, bucket, device)

    def capacity(self, span: int) -> int:
        if self._bucket:
            return span * self._bucket.home_rows
        block, ranks = Group(span).of(self.rank), self._layout.dp_group_ranks
        return (block[-1] // ranks - block[0] // ranks + 1) * self._group_rows

    def all_edges(self, source: Homes) -> list[int]:
        return source.edges

    def adapters(self, span: int) -> Tensor:
        return self.column("adapters", span)

    def column(self, name: str, span: int) -> Tensor:
        """One of the lists of `Homes`, for the rows of this rank's block of `span` ranks."""
        return self._table((name, span), self.capacity(span), lambda homes: self._slice(homes, name, span))

    def axis(self, axis: int, span: int) -> Tensor:
        """The rows' places on one axis of a rope that has three."""

        def places(homes: Homes) -> list[int]:
            rows = self._in_segments(homes, span)
            return [segment.axes[axis][at] if segment.axes else segment.start + at for segment, at in rows]

        return self._table(("axis", axis, span), self.capacity(span), places)

    def input_embeds(self, span: int, width: int) -> Rows:
        """The rows that come with the descriptor."""

        def gathered(homes: Homes) -> Any:
            places = list(self._in_segments(homes, span))
            rows = np.zeros((len(places), width), np.float32)
            for row, (segment, at) in zip(rows, places, strict=True):
                if segment.input_embeds:
                    row[:] = np.frombuffer(segment.input_embeds, np.float32, width, at * row.nbytes)
            return rows

        return Rows(self._table(("input_embeds", span), self.capacity(span), gathered, width), self.count(span))

    def slots(self, ring: int | None = None) -> Tensor:
        """Where this DP group's rows are cached: in their requests' pages, or in rings of so many pages a request."""
        span = self._layout.dp_group_ranks
        if ring is None:
            return self.column("slots", span)
        size = ring * PAGE_TOKENS

        def around(homes: Homes) -> list[int]:
            rows = zip(self._slice(homes, "states", span), self._slice(homes, "positions", span), strict=True)
            return [state * size + position % size for state, position in rows]

        return self._table(("slots in rings", ring), self.capacity(span), around)

    def context(self, span: int, ring: int | None = None) -> Context:
        ranks = self._layout.dp_group_ranks

        def listed(homes: Homes) -> list[int]:
            pages = homes.pages[self.rank // ranks]
            if ring is None:
                return pages
            owner = dict(zip(self._slice(homes, "first_page", ranks), self._slice(homes, "states", ranks), strict=True))
            around = [0] * len(pages)
            for first, stop in pairwise([*sorted(owner), len(pages)]):
                around[first:stop] = (owner[first] * ring + page % ring for page in range(stop - first))
            return around

        pages = self._table(("pages", ring), self._group_pages, listed)
        reach = self._bucket.reach if self._bucket else None
        return Context(self.column("positions", span), self.column("first_page", span), pages, reach=reach)

    def permutation(self, to_tokens: bool) -> Tensor:
        """The index that takes this DP group's rows from home order to token order, or back."""
        return self.in_token_order(None) if to_tokens else self.column("token_order", self._layout.dp_group_ranks)

    def recurrence(self) -> Recurrence:
        return Recurrence(self.in_token_order("positions"), self.in_token_order("states"))

    def in_token_order(self, name: str | None) -> Tensor:
        """One of the lists of `Homes` for this DP group's rows in token order, or else those rows' places."""
        span = self._layout.dp_group_ranks

        def ordered(homes: Homes) -> list[int]:
            places = self._slice(homes, "token_order", span)
            values = self._slice(homes, name, span) if name else range(len(places))
            return [value for _, value in sorted(zip(places, values, strict=True))]

        return self._table(("ordered", name), self.capacity(span), ordered)

    def _in_segments(self, homes: Homes, span: int) -> Iterator[tuple[Segment, int]]:
        """Each row's segment, and its place in that."""
        rows = zip(self._slice(homes, "segments", span), self._slice(homes, "positions", span), strict=True)
        return ((segment, position - segment.start) for segment, position in rows)

    def _slice(self, homes: Homes, name: str, span: int) -> list[Any]:
        first = self.rank - self.rank % span
        values: list[Any] = getattr(homes, name)
        return values[homes.edges[first] : homes.edges[first + span]]


class Chunk:
    """Some of the rows that need logits. They keep their homes."""

    def __init__(self, homes: Homes, wanted: list[Wanted]) -> None:
        self.homes, self.wanted = homes, wanted
        self.rows = [entry.row for entry in wanted]
        self.edges = [bisect_left(self.rows, edge) for edge in homes.edges]


class SelectedRows(RowSet[Chunk]):
    def __init__(self, rank: int, chunk_rows: int, bucket: Bucket | None = None, device: str = "cpu") -> None:
        super().__init__(rank, bucket, device)
        self.chunk_rows = chunk_rows

    def padded(self, bucket: Bucket, device: str) -> "SelectedRows":
        return SelectedRows(self.rank, self.chunk_rows, bucket, device)

    def capacity(self, span: int) -> int:
        return min(self.chunk_rows, span * self._bucket.home_rows) if self._bucket else self.chunk_rows

    def all_edges(self, source: Chunk) -> list[int]:
        return source.edges

    def adapters(self, span: int) -> Tensor:
        first = self.rank - self.rank % span

        def listed(chunk: Chunk) -> list[int]:
            return [chunk.homes.adapters[row] for row in chunk.rows[chunk.edges[first] : chunk.edges[first + span]]]

        return self._table(("adapters", span), self.chunk_rows, listed)

    def index(self, span: int) -> Tensor:
        """Where the selected rows lie among all rows of this rank's block of `span` ranks."""
        first = self.rank - self.rank % span

        def places(chunk: Chunk) -> list[int]:
            return [
                row - chunk.homes.edges[first] for row in chunk.rows[chunk.edges[first] : chunk.edges[first + span]]
            ]

        return self._table(("index", span), self.capacity(span), places)
