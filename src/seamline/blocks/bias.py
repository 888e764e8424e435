"""The bias of a projection whose inputs are sharded. As a complete term of its own, it counts once on any layout."""

from dataclasses import dataclass

from seamline.blocks.block import Block, WeightPath, addend_wire
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Loader
from seamline.planning.declarations import Branch
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement


@dataclass(frozen=True)
class Bias(Block):
    at: WeightPath
    hidden: int
    scale: float = 1.0

    def declare(self, layout: Layout, numerics: Numerics, batch: BatchKind) -> Branch:
        wire = addend_wire(self.hidden, numerics)
        return Branch(f"{self.at.path}.bias", takes=None, leaves=Placement(1), wire=wire, grains=1)

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        bias = loader.vector(self.at.bias(self.hidden), then=lambda bias: bias * self.scale)

        def run(home_rows: Rows, tracer: Tracer) -> Rows:
            out = tracer.addend_like(home_rows, self.hidden)
            tracer.kernels.fill(out, bias)
            return out

        return Shard(run)
