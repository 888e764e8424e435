"""The Mamba-2 mixer (Dao and Gu 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass

from seamline.blocks.bias import Bias
from seamline.blocks.block import Block
from seamline.blocks.norm import NormAcross, norm_across_ranks
from seamline.blocks.recurrent import Recurrent
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import MambaHeads, Matrix, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.layout import Layout
from seamline.planning.shards import scaled


@dataclass(frozen=True)
class Mamba2(Recurrent):
    state_size: int
    taps: int
    norm_eps: float | None  # of the norm over each group of heads, if there is one
    norm_before_gate: bool = False
    conv_bias: bool = True
    input_bias: bool = False
    output_bias: bool = False
    dt_limits: tuple[float, float] = (0.0, float("inf"))
    input_scale: float = 1.0
    part_scales: Sequence[float] = (1.0,) * 5  # of the projected z, x, B, C and dt
    output_scale: float = 1.0

    def terms(self) -> Sequence[Block]:
        return (self, Bias(self.at / "out_proj", self.hidden, self.output_scale)) if self.output_bias else (self,)

    @property
    def norms_across_heads(self) -> bool:
        return self.norm_eps is not None

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        at, h, size = self.at, self.heads, self.state_size
        heads, groups, group_of = self.share(layout, rank)
        inner, columns = h.count * h.width, scaled(heads, h.width)
        channels = inner + 2 * h.groups * size  # x, B and C pass through the convolution
        convolved = [columns, scaled(groups, size, inner), scaled(groups, size, inner + h.groups * size)]
        projected = [columns, *(scaled(own, 1, inner) for own in convolved), scaled(heads, 1, inner + channels)]
        outputs, own_channels = inner + channels + h.count, sum(map(len, convolved))

        def in_proj(parts: slice, role: Role) -> Matrix:
            weight, bias = (at / "in_proj").weight(outputs, self.hidden), (at / "in_proj").bias(outputs)
            linear = Linear(
                rows_of(*(weight.along(0, own) for own in projected[parts])),
                scales=[self.input_scale * scale for scale in self.part_scales[parts]],
                biases=[bias.along(0, own) for own in projected[parts] if self.input_bias],
                bias_scales=self.part_scales[parts],
                role=role,
            )
            return loader.matrix(linear)

        project, to_dt = in_proj(slice(4), Role.BULK), in_proj(slice(4, 5), Role.SENSITIVE)
        filters = (at / "conv1d").weight(channels, 1, self.taps)
        taps = loader.vector(*(filters.along(0, own) for own in convolved), then=lambda weight: weight[:, 0].T)
        conv_bias = (
            loader.vector(*((at / "conv1d").bias(channels).along(0, own) for own in convolved))
            if self.conv_bias
            else loader.constant([0.0] * own_channels)
        )
        a_log, d, dt_bias = ((at / name).itself(h.count).along(0, heads) for name in ("A_log", "D", "dt_bias"))
        decay = loader.vector(a_log, then=lambda logs: -logs.double().exp().float())
        dynamics = MambaHeads(group_of, decay, loader.vector(d), loader.vector(dt_bias), self.dt_limits)
        norm = None
        if self.norm_eps is not None:
            weight = loader.vector((at / "norm").weight(inner).along(0, columns))
            norm = NormAcross(weight, self.norm_eps, h.count, h.count // h.groups, heads, heads)
        output = (at / "out_proj").weight(self.hidden, inner).along(1, columns)
        mix = loader.matrix(Linear(rows_of(output), grain=h.width, scales=[self.output_scale]))
        windows, memory = loader.state(self.taps - 1, own_channels), loader.state(len(heads), size, h.width)

        def run(x: Rows, tracer: Tracer) -> Rows:
            kernels, order = tracer.kernels, tracer.tables.recurrence()
            parts, mixed, dt = (tracer.like(x, width) for width in (project.outputs, own_channels, len(heads)))
            kernels.matmul(x, project, parts)
            kernels.matmul(x, to_dt, dt)
            z, unmixed = parts.split(len(columns), own_channels)
            kernels.conv(unmixed, taps, conv_bias, order, windows, mixed)

            inputs, b, c = mixed.split(*map(len, convolved))
            y, out = tracer.like(x, len(columns)), tracer.sum(x, self.hidden)
            per_head = y.heads(len(heads), h.width)
            b, c = b.heads(len(groups), size), c.heads(len(groups), size)
            kernels.mamba_scan(inputs.heads(len(heads), h.width), b, c, dt, dynamics, order, memory, per_head)
            if not self.norm_before_gate:
                kernels.gate(y, z, "silu")
            if norm:
                norm_across_ranks(layout.dp_group_ranks, tracer, (norm, per_head))
            if self.norm_before_gate:
                kernels.gate(y, z, "silu")
            kernels.matmul(y, mix, out)
            return out

        return Shard(run)
