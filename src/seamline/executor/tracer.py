"""What a block is handed while it is traced: kernels, buffers, row tables and exchanges."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from seamline.executor.audit import Audit, Call
from seamline.executor.taps import Taps
from seamline.kernels.backend import Backend
from seamline.kernels.interface import grain_limit
from seamline.kernels.operands import Rows
from seamline.kernels.program import Op
from seamline.planning.declarations import Collective, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group
from seamline.transport.interface import LANES, Route, Transfer, Transport

if TYPE_CHECKING:  # blocks import this file, and planning a model must not import torch
    from torch import Tensor

    from seamline.executor.tables import AllRows, RowSet, SelectedRows
    from seamline.executor.workspace import Workspace


@dataclass
class Lane:
    """What one microbatch keeps from step to step. Lanes share nothing, so they can interleave or pause."""

    number: int
    all_rows: AllRows
    selected_rows: SelectedRows
    workspace: Workspace
    audit: Audit | None
    taps: Taps = field(default_factory=Taps)


class Tracer:
    """One trace of one lane for one kind of batch. Its ops collect in `ops`."""

    def __init__(
        self,
        layout: Layout,
        numerics: Numerics,
        rank: int,
        batch: Batch,
        lane: Lane,
        backend: Backend,
        transport: Transport,
        grains: int,
    ) -> None:
        self.layout, self.batch, self.lane, self.transport = layout, batch, lane, transport
        self.numerics = numerics
        self.part, self.rank = divmod(rank, layout.tp_size)
        self.tables = lane.all_rows
        self.rows: RowSet[Any] = lane.all_rows  # the selected rows, once the head has chosen them
        self.stage = ""
        self.ops: list[Op] = []
        self.kernels = backend.kernels(self.ops, grain_limit(grains))
        self.turns: list[int] = []  # places in `ops` where another lane may run, as an exchange is in flight
        self.kept: dict[Hashable, Rows] = {}  # for later stages: see `once`, and what a branch declares that it gives
        self.fetched: Tensor | None = None  # the weights that the running branch declared as its fetch

    def buffer(self, span: int, width: int, dtype: str = "float32") -> Rows:
        """For the rows of this rank's block of `span` ranks. It lasts until the plan's step ends."""
        rows = self.counted(self.rows.capacity(span), self.rows.count(span), width, dtype)
        return replace(rows, adapters=self.rows.adapters(span)) if self.numerics.with_adapters else rows

    def like(self, rows: Rows, width: int, dtype: str = "float32") -> Rows:
        return replace(rows, data=self.lane.workspace.take(len(rows.data), width, dtype))

    def sum(self, rows: Rows, width: int) -> Rows:
        """Like `like`, for an addend."""
        return self.like(rows, width, self.numerics.sum_dtype)

    def counted(self, capacity: int, count: Tensor, width: int, dtype: str = "float32") -> Rows:
        return Rows(self.lane.workspace.take(capacity, width, dtype), count)

    def integers(self, count: int) -> Tensor:
        return self.lane.workspace.take(1, count, "int32")[0]

    def once(self, key: Hashable, compute: Callable[[], Rows]) -> Rows:
        """Rows that the first stage to ask computes and later stages reuse, such as rope's angles."""
        if key not in self.kept:
            self.kept[key] = compute()
        return self.kept[key]

    def all_reduce(self, name: str, group: Group, x: Rows) -> None:
        call = self.call(Collective.ALL_REDUCE, name, self.members(group), x)
        self.run(call, self.transport.all_reduce(call.route, x))

    def reduce_scatter(self, name: str, group: Group, x: Rows, edges: Tensor, out: Rows) -> None:
        call = self.call(Collective.REDUCE_SCATTER, name, self.members(group), x)
        self.run(call, self.transport.reduce_scatter(call.route, x, edges, out))

    def all_gather(self, name: str, group: Group, x: Rows, edges: Tensor, out: Rows) -> None:
        call = self.call(Collective.ALL_GATHER, name, self.members(group), x)
        self.run(call, self.transport.all_gather(call.route, x, edges, out))

    def all_to_all(self, name: str, group: Group, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> None:
        call = self.call(Collective.ALL_TO_ALL, name, self.members(group), x)
        self.run(call, self.transport.all_to_all(call.route, x, edges, out, out_edges))

    def columns_to_homes(self, name: str, x: Rows, columns: Sequence[range], out: Rows) -> None:
        call = self.call(Collective.ALL_TO_ALL, name, self.members(Group(len(columns))), x)
        self.run(call, self.transport.columns_to_homes(call.route, x, self.rows.edges(len(columns)), columns, out))

    def members(self, group: Group) -> tuple[int, ...]:
        return tuple(self.part * self.layout.tp_size + rank for rank in group.of(self.rank))

    def call(self, kind: Collective, name: str, ranks: tuple[int, ...], x: Rows, *, beside: bool = False) -> Call:
        """An exchange that stays in flight `beside` later ones travels on a lane of its own."""
        route = Route(ranks, self.lane.number + beside * LANES // 2, f"{self.stage}: {kind.value} of {name}")
        return Call(self.stage, kind, route, wire_of(x), x.count)

    def start(self, call: Call, transfer: Transfer) -> None:
        if self.lane.audit:
            self.ops.append(partial(self.lane.audit.saw, call))
        self.ops.append(transfer.start)
        # After every start, a fetch's too: lanes then alternate alike on all ranks, whatever batch each holds.
        self.turns.append(len(self.ops))

    def run(self, call: Call, transfer: Transfer) -> None:
        self.start(call, transfer)
        self.ops.append(transfer.wait)


def wire_of(rows: Rows) -> Wire:
    return Wire(rows.width, str(rows.data.dtype).removeprefix("torch."))
