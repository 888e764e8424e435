"""Routed experts. Rows and weights must meet: rows are gathered, rows are dispatched, or weights are fetched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from seamline.blocks.block import Block, Weights, summed
from seamline.blocks.mlp import SWIGLU, inner_names
from seamline.blocks.projections import Direct
from seamline.blocks.rounded_input import on_rounded_input, rounding_prologue
from seamline.blocks.router import Router
from seamline.checkpoint.tensors import Piece
from seamline.executor.stage import FetchSource, Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Matrix, Rows, Unfinalized
from seamline.loading.loader import Linear, Loader
from seamline.planning.declarations import Branch, Collective, Exchange, Wire
from seamline.planning.expert_shards import expert_shards
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group, Placement
from seamline.planning.shards import grain_of, grains_in, shares

DISPATCH, COMBINE, FETCH = "rows for experts", "experts' outputs", "experts' weights"

Prepare = Callable[[Rows, Tracer], tuple[Rows, Rows, Rows]]
"""From x to the experts' input, ids and weights."""


@dataclass(frozen=True)
class MoE(Block):
    at: Weights
    hidden: int
    width: int
    router: Router
    activation: Activation = SWIGLU
    identity_experts: int = 0  # the router's last choices, which pass the input on
    latent: tuple[Weights, int] | None = None  # a projection to a narrower width, in which the experts work and answer

    @property
    def experts(self) -> int:
        return self.router.experts - self.identity_experts

    @property
    def outer(self) -> int:
        """The width of an expert's input and output."""
        return self.latent[1] if self.latent else self.hidden

    def _parcel(self, numerics: Numerics) -> tuple[int, int, int, int]:
        """The widths of a dispatched [row | experts' ids | their weights | adapter's id]."""
        return self.outer, self.router.routing.k, self.router.routing.k, int(numerics.with_adapters)

    def terms(self) -> Sequence[Block]:
        return (self, IdentityExperts(self)) if self.identity_experts else (self,)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        span, k, wire = layout.experts_span, self.router.routing.k, summed(self.outer, numerics)
        exchanges: tuple[Exchange, ...] = ()
        if layout.dispatches:
            exchanges = (
                Exchange(DISPATCH, Collective.ALL_TO_ALL, _expert_group(layout), Wire(sum(self._parcel(numerics)))),
                Exchange(COMBINE, Collective.ALL_TO_ALL, _expert_group(layout), wire),
            )
        weights = Wire((2 + self.activation.gated) * self.outer * self.width, "bfloat16")
        fetch = Exchange(FETCH, Collective.ALL_GATHER, Group(layout.dwdp_size), weights, nominal=True)
        return Branch(
            f"{self.at.path}.experts",
            takes=span,
            leaves=Placement(span, span),
            wire=wire,
            grains=k * grains_in(self.width),
            unfinalized=not layout.dispatches,
            prologue=rounding_prologue(self.hidden, numerics),
            exchanges=exchanges,
            fetch=fetch if layout.dwdp_size > 1 else None,
        )

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        choose = self.router.load(self.hidden, loader)
        narrow = (
            Direct(self.latent[0]).load(self.hidden, self.outer, range(self.outer), loader) if self.latent else None
        )

        def route(x: Rows, tracer: Tracer) -> tuple[Rows, Rows, Rows]:
            inputs = tracer.like(x, self.outer) if narrow else x
            if narrow:
                narrow(x, inputs, tracer)
            return inputs, *choose(x, tracer)

        load = self._load_fetching if layout.dwdp_size > 1 else self._load_resident
        return on_rounded_input(load(layout, rank, loader, route), self.hidden)

    def _load_resident(self, layout: Layout, rank: int, loader: Loader, route: Prepare) -> Shard:
        group = _expert_group(layout)
        peers = [
            expert_shards(experts, self.width, layout.parts(layout.moe_tp))[rank % layout.moe_tp]
            for experts in shares(self.experts, layout.parts(group.size, group.stride))
        ]
        owners, own = [peer.experts for peer in peers], peers[group.index(rank)]
        held = own.experts
        up, down = map(loader.matrix, self._linears(held, own.columns))
        k = self.router.routing.k

        def gathered(x: Rows, tracer: Tracer) -> Unfinalized:
            return self._apply(*route(x, tracer), up, down, held, tracer)

        def fields(parcels: Rows, numerics: Numerics) -> tuple[Rows, Rows, Rows]:
            rows, ids, weights, adapters = parcels.split(*self._parcel(numerics))
            rows = replace(rows, adapters=adapters.as_integers().data[:, 0]) if numerics.with_adapters else rows
            return rows, ids.as_integers(), weights

        def dispatched(x: Rows, tracer: Tracer) -> Rows:
            """A row travels once to each rank that has any of its experts, and comes back as one partial sum."""
            kernels, (x, ids, weights) = tracer.kernels, route(x, tracer)
            index = tracer.integers(len(x.data) * min(k, group.size))
            out_edges, in_edges, back_edges = (tracer.integers(group.size + 1) for _ in range(3))
            kernels.dispatch(ids, owners, index, out_edges)
            sent = tracer.counted(len(index), out_edges[-1], sum(self._parcel(tracer.numerics)))
            for source, columns in zip((x, ids, weights), fields(sent, tracer.numerics), strict=True):
                kernels.take(source, columns, index=index)
            if x.adapters is not None:
                last = sent.columns(sent.width - 1, sent.width).as_integers()
                kernels.take(Rows(x.adapters[:, None], x.count), last, index=index)

            arrived = tracer.counted(tracer.rows.capacity(group.size * group.stride), in_edges[-1], sent.width)
            tracer.all_to_all(DISPATCH, group, sent, out_edges, arrived, in_edges)
            results, returned, out = (tracer.sum(like, self.outer) for like in (arrived, sent, x))
            kernels.finalize(self._apply(*fields(arrived, tracer.numerics), up, down, held, tracer), None, results)
            tracer.all_to_all(COMBINE, group, results, in_edges, returned, back_edges)
            kernels.fill(out)
            kernels.add(returned, out, index=index)
            return out

        return Shard(dispatched if layout.dispatches else gathered)

    def _load_fetching(self, layout: Layout, rank: int, loader: Loader, route: Prepare) -> Shard:
        owners = shares(self.experts, layout.dwdp_size)
        own, matrices = loader.side_by_side(*self._linears(owners[rank % layout.dwdp_size], range(self.width)))
        edges = loader.constant([0, *(each.stop for each in owners)], "int32")

        def run(x: Rows, tracer: Tracer) -> Unfinalized:
            assert tracer.fetched is not None
            banks = tracer.fetched.split([matrix.data.shape[1] for matrix in matrices], 1)
            up, down = (replace(matrix, data=bank) for matrix, bank in zip(matrices, banks, strict=True))
            return self._apply(*route(x, tracer), up, down, range(self.experts), tracer)

        return Shard(run, fetch_source=FetchSource(own, edges, self.experts))

    def _apply(
        self, x: Rows, ids: Rows, weights: Rows, up: Matrix, down: Matrix, held: range, tracer: Tracer
    ) -> Unfinalized:
        out = Unfinalized(tracer.sum(x, ids.width * self.outer).heads(ids.width, self.outer), ids, held)
        tracer.kernels.experts(x, weights, up, down, out)
        return out

    def _linears(self, held: range, columns: range) -> tuple[Linear, Linear]:
        def inner(expert: int) -> list[Piece]:
            parts = (self.at / "experts" / expert / name for name in inner_names(self.activation))
            return [part.weight(self.width, self.outer).along(0, columns) for part in parts]

        def down(expert: int) -> list[Piece]:
            return [(self.at / "experts" / expert / "down_proj").weight(self.outer, self.width).along(1, columns)]

        choice = self.router.routing.k, self.router.experts
        up = Linear(inner, held, activation=self.activation, choice=choice)
        return up, Linear(down, held, grain=grain_of(self.width), choice=choice)


@dataclass(frozen=True)
class IdentityExperts(Block):
    """Experts with no weights (LongCat). They need nothing from other ranks, so each row's home computes them."""

    moe: MoE

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        hidden = self.moe.hidden
        name, prologue = f"{self.moe.at.path}.identity", rounding_prologue(hidden, numerics)
        return Branch(name, 1, Placement(1), summed(hidden, numerics), grains=1, prologue=prologue)

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        moe = self.moe
        route = moe.router.load(moe.hidden, loader)

        def run(x: Rows, tracer: Tracer) -> Rows:
            out = tracer.sum(x, moe.hidden)
            tracer.kernels.identity_experts(x, *route(x, tracer), moe.experts, out)
            return out

        return on_rounded_input(Shard(run), moe.hidden)


def _expert_group(layout: Layout) -> Group:
    """One rank from each MoE TP group. Those groups hold different experts."""
    return Group(layout.ep_size, stride=layout.moe_tp)
