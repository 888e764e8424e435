"""The two ends of a decoder. Both share the vocabulary over all ranks of their part."""

from dataclasses import dataclass, replace

from seamline.blocks.block import Block, Weights
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.declarations import Branch, Collective, Exchange, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group, Placement
from seamline.planning.shards import column_share

LOGITS = "logits"


@dataclass(frozen=True)
class Table:
    """Weights [vocabulary, hidden]."""

    at: Weights
    vocabulary: int
    hidden: int

    def share(self, layout: Layout, rank: int) -> range:
        return column_share(self.vocabulary, layout.parts(layout.tp_size), rank)

    def linear(self, layout: Layout, rank: int) -> Linear:
        own = self.at.weight(self.vocabulary, self.hidden).along(0, self.share(layout, rank))
        return Linear(rows_of(own), role=Role.SENSITIVE)


@dataclass(frozen=True)
class Embedding(Block):
    table: Table

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        # Only one addend of a row is not zero, so float32 is exact too.
        return Branch("embedding", None, Placement(layout.tp_size, layout.tp_size), Wire(self.table.hidden))

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        table, first_id = loader.matrix(self.table.linear(layout, rank)), self.table.share(layout, rank).start

        def run(rows: Rows, tracer: Tracer) -> Rows:
            out = tracer.like(rows, self.table.hidden)
            tracer.kernels.lookup(table, tracer.tables.column("tokens", layout.tp_size), first_id, out)
            return out

        return Shard(run)


@dataclass(frozen=True)
class Head(Block):
    """Leaves whole rows of logits at their homes, where they are sampled."""

    table: Table
    scale: float = 1.0

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        ranks = layout.tp_size
        widths = tuple(len(self.table.share(layout, rank)) for rank in range(ranks))
        homeward = Exchange(LOGITS, Collective.ALL_TO_ALL, Group(ranks), Wire(max(widths)), widths)
        return Branch("head", ranks, Placement(1), Wire(self.table.vocabulary), exchanges=(homeward,) * (ranks > 1))

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        matrix = loader.matrix(replace(self.table.linear(layout, rank), scales=[self.scale]))

        def run(x: Rows, tracer: Tracer) -> Rows:
            columns = [self.table.share(layout, member) for member in range(layout.tp_size)]
            own = tracer.like(x, len(columns[rank]))
            tracer.kernels.matmul(x, matrix, own)
            if layout.tp_size == 1:
                return own
            out = tracer.buffer(1, self.table.vocabulary)
            tracer.columns_to_homes(LOGITS, own, columns, out)
            return out

        return Shard(run)
