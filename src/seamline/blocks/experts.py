"""A MoE's experts as one stack of FFNs: where their weights lie, and how a rank runs those that it has."""

from dataclasses import dataclass
from typing import NamedTuple

from seamline.blocks.block import WeightPath
from seamline.blocks.mlp import input_projections
from seamline.blocks.router import Router
from seamline.checkpoint.tensors import TensorSlice
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Matrix, Rows, Unfinalized
from seamline.loading.loader import Linear
from seamline.planning.expert_shards import ExpertShard
from seamline.planning.shards import grain_of


class ExpertInputs(NamedTuple):
    x: Rows  # [rows, width]
    ids: Rows  # int32 [rows, k]: each row's chosen experts
    weights: Rows  # [rows, k]: the router's weight for each


@dataclass(frozen=True)
class Experts:
    """Expert n's weights lie under `at / n`."""

    at: WeightPath
    hidden: int
    width: int
    activation: Activation
    router: Router

    def linears(self, shard: ExpertShard) -> tuple[Linear, Linear]:
        """One rank's part of the gate and up projections, and of the down projections."""

        def gate_up_pieces(expert: int) -> list[TensorSlice]:
            projections = [self.at / expert / name for name in input_projections(self.activation)]
            return [each.weight(self.width, self.hidden).along(0, shard.columns) for each in projections]

        def down_pieces(expert: int) -> list[TensorSlice]:
            return [(self.at / expert / "down_proj").weight(self.hidden, self.width).along(1, shard.columns)]

        choice = self.router.routing.k, self.router.experts
        gate_up = Linear(gate_up_pieces, shard.experts, activation=self.activation, choice=choice)
        down = Linear(down_pieces, shard.experts, grain=grain_of(self.width), choice=choice)
        return gate_up, down


@dataclass(frozen=True)
class LoadedExperts:
    gate_up_proj: Matrix
    down_proj: Matrix
    ids: range  # of the experts in those stacks

    def run(self, inputs: ExpertInputs, tracer: Tracer) -> Unfinalized:
        """The weighted output of each of these experts that a row has chosen."""
        top_k, hidden = inputs.ids.width, inputs.x.width
        parts = tracer.addend_like(inputs.x, top_k * hidden).heads(top_k, hidden)
        out = Unfinalized(parts, inputs.ids, self.ids)
        tracer.kernels.experts(inputs.x, inputs.weights, self.gate_up_proj, self.down_proj, out)
        return out
