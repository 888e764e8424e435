"""Projections of a stage's input that a family can choose between, and the output gate that uses one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from seamline.blocks.block import WeightPath
from seamline.blocks.router import Router
from seamline.blocks.rules import ReadRule
from seamline.checkpoint.tensors import TensorSlice
from seamline.executor.stage import Reader
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Rows, Unfinalized
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.shards import scaled


def load_fused(linear: Linear, loader: Loader) -> Reader:
    """Several projections of one input, side by side. Neighbours that share a format share a matmul."""
    matrices = [loader.matrix(part) for part in loader.precision.alike_parts(linear)]

    def project(x: Rows, out: Rows, tracer: Tracer) -> None:
        for matrix, columns in zip(matrices, out.split(*(each.outputs for each in matrices)), strict=True):
            tracer.kernels.matmul(x, matrix, columns)

    return project


class Projection(ABC):
    @abstractmethod
    def load(self, hidden: int, total: int, columns: range, loader: Loader) -> Reader:
        """From rows that are `hidden` wide to this rank's `columns` of `total` outputs."""


@dataclass(frozen=True)
class Direct(Projection):
    """One matrix."""

    at: WeightPath
    scale: float = 1.0
    role: Role = Role.BULK

    def load(self, hidden: int, total: int, columns: range, loader: Loader) -> Reader:
        weight = self.at.weight(total, hidden).along(0, columns)
        matrix = loader.matrix(Linear(rows_of(weight), scales=[self.scale], role=self.role))
        return lambda x, out, tracer: tracer.kernels.matmul(x, matrix, out)


@dataclass(frozen=True)
class LowRank(Projection):
    """Through a latent that every rank computes whole."""

    down: WeightPath
    up: WeightPath
    latent: int
    norm: ReadRule | None = None
    role: Role = Role.BULK

    def load(self, hidden: int, total: int, columns: range, loader: Loader) -> Reader:
        down_proj = Direct(self.down, role=self.role).load(hidden, self.latent, range(self.latent), loader)
        normalize = self.norm.load(self.latent, loader) if self.norm else None
        up_proj = Direct(self.up, role=self.role).load(self.latent, total, columns, loader)

        def project(x: Rows, out: Rows, tracer: Tracer) -> None:
            latent = tracer.like(x, self.latent)
            down_proj(x, latent, tracer)
            if normalize:
                normalize(latent, latent, tracer)
            up_proj(latent, out, tracer)

        return project


@dataclass(frozen=True)
class Routed(Projection):
    """A weighted sum of `silu(expert(x))` over a row's chosen experts. A rank has its own columns of them all."""

    experts: WeightPath
    router: Router

    def load(self, hidden: int, total: int, columns: range, loader: Loader) -> Reader:
        route = self.router.load(hidden, loader)
        top_k, all_experts = self.router.routing.k, range(self.router.experts)

        def pieces(expert: int) -> list[TensorSlice]:
            return [(self.experts / expert).weight(total, hidden).along(0, columns)]

        silu = Activation(gated=False)
        stack = loader.matrix(Linear(pieces, all_experts, activation=silu, choice=(top_k, len(all_experts))))

        def project(x: Rows, out: Rows, tracer: Tracer) -> None:
            ids, weights = route(x, tracer)
            parts = tracer.like(x, top_k * len(columns)).heads(top_k, len(columns))
            outputs = Unfinalized(parts, ids, all_experts)
            tracer.kernels.experts(x, weights, stack, None, outputs)
            tracer.kernels.finalize(outputs, None, out)

        return project


@dataclass(frozen=True)
class OutputGate:
    """Multiplies a mixer's heads by `function(projection(x))`, one factor for each column or for each head."""

    projection: Projection
    function: str = "sigmoid"
    per_head: bool = False

    def load(self, hidden: int, total_heads: int, heads: range, head_dim: int, loader: Loader) -> Reader:
        """The result takes x, and gates [rows, heads, head_dim] in place."""
        gates_per_head = 1 if self.per_head else head_dim
        project = self.projection.load(hidden, total_heads * gates_per_head, scaled(heads, gates_per_head), loader)

        def gate(x: Rows, head_outputs: Rows, tracer: Tracer) -> None:
            gates = tracer.like(x, len(heads) * gates_per_head)
            project(x, gates, tracer)
            tracer.kernels.gate(head_outputs, gates.heads(len(heads), gates_per_head), self.function)

        return gate
