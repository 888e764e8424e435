"""Experts with no weights, whose output is their input (LongCat's zero-computation experts)."""

from dataclasses import dataclass

from seamline.blocks.block import Block, WeightPath, addend_wire
from seamline.blocks.rounded_input import on_rounded_input, rounding_prologue
from seamline.blocks.router import Router
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Loader
from seamline.planning.declarations import Branch
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement


@dataclass(frozen=True)
class IdentityExperts(Block):
    """They need nothing from other ranks, so each row's home computes them, as a term of their own."""

    at: WeightPath  # of the MoE
    hidden: int
    router: Router
    first_id: int  # among the router's choices

    def declare(self, layout: Layout, numerics: Numerics, batch: BatchKind) -> Branch:
        return Branch(
            f"{self.at.path}.identity",
            takes=1,
            leaves=Placement(1),
            wire=addend_wire(self.hidden, numerics),
            grains=1,
            prologue=rounding_prologue(self.hidden, numerics),
        )

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        route = self.router.load(self.hidden, loader)

        def run(x: Rows, tracer: Tracer) -> Rows:
            out = tracer.addend_like(x, self.hidden)
            ids, weights = route(x, tracer)
            tracer.kernels.identity_experts(x, ids, weights, self.first_id, out)
            return out

        return on_rounded_input(Shard(run), self.hidden)
