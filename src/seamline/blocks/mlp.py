"""The feed-forward network, dense or as a MoE's shared expert."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from seamline.blocks.bias import Bias
from seamline.blocks.block import Block, Weights, summed
from seamline.blocks.rounded_input import on_rounded_input, rounding_prologue
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.declarations import Branch
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement
from seamline.planning.shards import column_share, grain_of, grains_in

SWIGLU = Activation()


def inner_names(activation: Activation) -> tuple[str, ...]:
    return ("gate_proj", "up_proj") if activation.gated else ("up_proj",)


@dataclass(frozen=True)
class MLP(Block):
    """`down(activation(gate(x), up(x)))`, or ungated, with its inner columns shared over a block of ranks."""

    at: Weights
    hidden: int
    width: int
    activation: Activation = SWIGLU
    bias: bool = False
    gate_scale: float = 1.0
    output_scale: float = 1.0
    output_gate: Weights | None = None  # one sigmoid per row scales the output

    def ranks(self, layout: Layout) -> int:
        return layout.moe_dense_tp_size or layout.tp_size

    def terms(self) -> Sequence[Block]:
        return (self, Bias(self.at / "down_proj", self.hidden, self.output_scale)) if self.bias else (self,)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        ranks = self.ranks(layout)
        return Branch(
            self.at.path, ranks, Placement(ranks, ranks), summed(self.hidden, numerics), grains_in(self.width)
        )

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        ranks, inner = self.ranks(layout), [self.at / name for name in inner_names(self.activation)]
        own = column_share(self.width, layout.parts(ranks), rank % ranks)
        weights = rows_of(*(part.weight(self.width, self.hidden).along(0, own) for part in inner))
        biases = [part.bias(self.width).along(0, own) for part in inner if self.bias]
        scales = [self.gate_scale, 1.0][-len(inner) :]
        up = loader.matrix(
            Linear(weights, scales=scales, biases=biases, bias_scales=scales, activation=self.activation)
        )
        output = (self.at / "down_proj").weight(self.hidden, self.width).along(1, own)
        down = loader.matrix(Linear(rows_of(output), grain=grain_of(self.width), scales=[self.output_scale]))
        gate = None
        if self.output_gate:
            gate = loader.matrix(Linear(rows_of(self.output_gate.weight(1, self.hidden)), role=Role.DECISIVE))

        def run(x: Rows, tracer: Tracer) -> Rows:
            inside, out = tracer.like(x, len(own)), tracer.sum(x, self.hidden)
            tracer.kernels.matmul(x, up, inside)
            if gate:  # before the last projection, so that each grain is final
                gates = tracer.like(x, 1)
                tracer.kernels.matmul(x, gate, gates)
                tracer.kernels.gate(inside, gates, "sigmoid")
            tracer.kernels.matmul(inside, down, out)
            return out

        return Shard(run)


class SharedExpert(MLP):
    """By default it lies as the routed experts do, so that both cost one gather and one reduce."""

    def ranks(self, layout: Layout) -> int:
        return _shared_ranks(layout)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        return replace(super().declare(layout, numerics, batch), prologue=rounding_prologue(self.hidden, numerics))

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        return on_rounded_input(super().load(layout, rank, loader), self.hidden)


@dataclass(frozen=True)
class Widening(Block):
    """Takes latent experts' sum back to the model's width. It lies as a shared expert does, and shares its reduce."""

    at: Weights
    hidden: int
    latent: int

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        ranks = _shared_ranks(layout)
        return Branch(
            self.at.path, ranks, Placement(ranks, ranks), summed(self.hidden, numerics), grains_in(self.latent)
        )

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        own = column_share(self.latent, layout.parts(_shared_ranks(layout)), rank % _shared_ranks(layout))
        weights = rows_of(self.at.weight(self.hidden, self.latent).along(1, own))
        matrix = loader.matrix(Linear(weights, grain=grain_of(self.latent)))

        def run(x: Rows, tracer: Tracer) -> Rows:
            out = tracer.sum(x, self.hidden)
            tracer.kernels.matmul(x.columns(own.start, own.stop), matrix, out)
            return out

        return Shard(run)


def _shared_ranks(layout: Layout) -> int:
    return layout.shared_experts_tp_size or layout.experts_span
