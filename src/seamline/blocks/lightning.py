"""Lightning attention (Qin et al. 2024): linear attention that fades at a fixed rate in each head.

It is Mamba-2's scan with a step of 1, keys for B and queries for C.
"""

from dataclasses import dataclass, replace

from seamline.blocks.norm import NormAcross, NormAt, norm_across_ranks
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.recurrent import Recurrent
from seamline.blocks.rope import Rope
from seamline.errors import CheckpointError
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import MambaHeads, Rows
from seamline.loading.loader import Linear, Loader, rows_of
from seamline.planning.layout import Layout
from seamline.planning.shards import scaled


@dataclass(frozen=True)
class Lightning(Recurrent):
    rope: Rope
    norm: NormAt
    norm_groups: int  # of heads, in the output's norm
    limits: float  # multiplies each head's ALiBi slope

    def __post_init__(self) -> None:
        if self.heads.count % self.norm_groups:
            raise CheckpointError(
                f"The config's group_norm_size {self.norm_groups} does not divide its {self.heads.count} heads."
            )

    @property
    def norms_across_heads(self) -> bool:
        return True

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        at, count, width = self.at, self.heads.count, self.heads.width
        heads, _, _ = self.share(layout, rank)
        own, held = scaled(heads, width), len(heads)
        weights = ((at / f"{name}_proj").weight(count * width, self.hidden).along(0, own) for name in "qkv")
        project = loader.matrix(Linear(rows_of(*weights)))
        query_norm = replace(self.norm(at / "q_norm"), scale=width**-0.5).load(width, loader)
        key_norm, rotate = self.norm(at / "k_norm").load(width, loader), self.rope.load(loader, ordered=True)
        zeros, rates = loader.constant([0.0] * held), loader.constant([-self.limits * _slope(h, count) for h in heads])
        dynamics = MambaHeads(range(held), rates, zeros, zeros, dt_limits=(1.0, 1.0))
        last = self.norm(at / "g_norm")
        norm = NormAcross(
            last.weight(count * width, loader, own), last.eps, count, count // self.norm_groups, heads, heads
        )
        gate = OutputGate(Direct(at / "g_proj")).load(self.hidden, count, heads, width, loader)
        mix = loader.matrix(
            Linear(rows_of((at / "o_proj").weight(self.hidden, count * width).along(1, own)), grain=width)
        )
        memory = loader.state(held, width, width)

        def run(x: Rows, tracer: Tracer) -> Rows:
            projected, dt, y = (tracer.like(x, size) for size in (3 * len(own), held, len(own)))
            tracer.kernels.matmul(x, project, projected)
            q, k, v = (part.heads(held, width) for part in projected.split(*[len(own)] * 3))
            query_norm(q, q, tracer)
            key_norm(k, k, tracer)
            rotate(projected.columns(0, 2 * len(own)).heads(2 * held, width), layout.dp_group_ranks, tracer)
            tracer.kernels.fill(dt)
            per_head, out = y.heads(held, width), tracer.sum(x, self.hidden)
            tracer.kernels.mamba_scan(v, k, q, dt, dynamics, tracer.tables.recurrence(), memory, per_head)
            norm_across_ranks(layout.dp_group_ranks, tracer, (norm, per_head))
            gate(x, per_head, tracer)
            tracer.kernels.matmul(y, mix, out)
            return out

        return Shard(run)


def _slope(head: int, heads: int) -> float:
    """ALiBi's: a geometric series over the largest power of two of heads, whose first gaps the other heads fill."""
    whole = 1 << (heads.bit_length() - 1)
    return float(2 ** (-8 * (head + 1 if head < whole else head - whole + 0.5) / whole))
