"""Ways to make some heads' worth of columns from a stage's input, other than one plain matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from seamline.blocks.block import Weights
from seamline.blocks.router import Router
from seamline.blocks.rules import Read
from seamline.executor.stage import Reader
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Rows, Unfinalized
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.shards import scaled


class Projection(ABC):
    @abstractmethod
    def load(self, hidden: int, total: int, own: range, loader: Loader) -> Reader:
        """Makes the columns `own` of `total`."""


@dataclass(frozen=True)
class Direct(Projection):
    at: Weights
    scale: float = 1.0
    role: Role = Role.BULK

    def load(self, hidden: int, total: int, own: range, loader: Loader) -> Reader:
        matrix = loader.matrix(
            Linear(rows_of(self.at.weight(total, hidden).along(0, own)), scales=[self.scale], role=self.role)
        )
        return lambda x, out, tracer: tracer.kernels.matmul(x, matrix, out)


@dataclass(frozen=True)
class LowRank(Projection):
    """Through a latent that every rank computes whole."""

    down: Weights
    up: Weights
    latent: int
    norm: Read | None = None
    role: Role = Role.BULK

    def load(self, hidden: int, total: int, own: range, loader: Loader) -> Reader:
        narrow = Direct(self.down, role=self.role).load(hidden, self.latent, range(self.latent), loader)
        normalize = self.norm.load(self.latent, loader) if self.norm else None
        widen = Direct(self.up, role=self.role).load(self.latent, total, own, loader)

        def project(x: Rows, out: Rows, tracer: Tracer) -> None:
            latent = tracer.like(x, self.latent)
            narrow(x, latent, tracer)
            if normalize:
                normalize(latent, latent, tracer)
            widen(latent, out, tracer)

        return project


@dataclass(frozen=True)
class Routed(Projection):
    """A weighted sum of `silu(expert(x))` over a row's chosen experts. A rank has its own columns of them all."""

    experts: Weights
    router: Router

    def load(self, hidden: int, total: int, own: range, loader: Loader) -> Reader:
        route, k, held = self.router.load(hidden, loader), self.router.routing.k, range(self.router.experts)
        stack = loader.matrix(
            Linear(
                lambda expert: [(self.experts / expert).weight(total, hidden).along(0, own)],
                held,
                activation=Activation(gated=False),
                choice=(k, len(held)),
            )
        )

        def project(x: Rows, out: Rows, tracer: Tracer) -> None:
            ids, weights = route(x, tracer)
            parts = Unfinalized(tracer.like(x, k * len(own)).heads(k, len(own)), ids, held)
            tracer.kernels.experts(x, weights, stack, None, parts)
            tracer.kernels.finalize(parts, None, out)

        return project


@dataclass(frozen=True)
class OutputGate:
    """Multiplies a mixer's heads by `function(projection(x))`, one factor for each column or for each head."""

    projection: Projection
    function: str = "sigmoid"
    per_head: bool = False

    def load(self, hidden: int, count: int, heads: range, width: int, loader: Loader) -> Reader:
        each = 1 if self.per_head else width
        project = self.projection.load(hidden, count * each, scaled(heads, each), loader)

        def gate(x: Rows, mixed: Rows, tracer: Tracer) -> None:
            gates = tracer.like(x, len(heads) * each)
            project(x, gates, tracer)
            tracer.kernels.gate(mixed, gates.heads(len(heads), each), self.function)

        return gate
