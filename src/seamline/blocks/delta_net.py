"""The gated delta net (Yang et al. 2024), and Kimi's KDA, which forgets at a rate of its own in each key channel."""

from dataclasses import dataclass

from seamline.blocks.norm import RMSNorm
from seamline.blocks.projections import Direct, OutputGate, Projection
from seamline.blocks.recurrent import Recurrent
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import DeltaGates, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.layout import Layout
from seamline.planning.shards import scaled


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """Its heads are those of the values, and their groups share a query and a key."""

    key_width: int
    taps: int
    forget: Projection
    norm: RMSNorm  # of each head's output, before the gate
    gate: OutputGate
    per_channel: bool = False
    floor: float | None = None  # of the logarithm of the decay

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        at, h, size = self.at, self.heads, self.key_width
        heads, groups, group_of = self.share(layout, rank)
        keys, values = (h.groups * size, scaled(groups, size)), (h.count * h.width, scaled(heads, h.width))
        convolved = {"q": keys, "k": keys, "v": values}
        widths = [len(own) for _, own in convolved.values()]

        projected = convolved.items()
        weights = ((at / f"{name}_proj").weight(total, self.hidden).along(0, own) for name, (total, own) in projected)
        project = loader.matrix(Linear(rows_of(*weights)))
        filters = (
            (at / f"{name}_conv1d").weight(total, 1, self.taps).along(0, own)
            for name, (total, own) in convolved.items()
        )
        taps, no_bias = (
            loader.vector(*filters, then=lambda weight: weight[:, 0].T),
            loader.constant([0.0] * sum(widths)),
        )
        to_beta = Direct(at / "b_proj", role=Role.SENSITIVE).load(self.hidden, h.count, heads, loader)
        gates = size if self.per_channel else 1
        to_forget = self.forget.load(self.hidden, h.count * gates, scaled(heads, gates), loader)
        bias = loader.vector((at / "dt_bias").itself(h.count * gates).along(0, scaled(heads, gates)))
        rate = loader.vector(
            (at / "A_log").itself(h.count).along(0, heads), then=lambda logs: logs.double().exp().float()
        )
        normalize, gate = self.norm.load(h.width, loader), self.gate.load(self.hidden, h.count, heads, h.width, loader)
        mix = loader.matrix(
            Linear(rows_of((at / "o_proj").weight(self.hidden, values[0]).along(1, values[1])), grain=h.width)
        )
        windows, memory = loader.state(self.taps - 1, sum(widths)), loader.state(len(heads), size, h.width)

        def run(x: Rows, tracer: Tracer) -> Rows:
            kernels, order = tracer.kernels, tracer.tables.recurrence()
            unmixed, mixed = tracer.like(x, sum(widths)), tracer.like(x, sum(widths))
            beta, forget = tracer.like(x, len(heads)), tracer.like(x, len(heads) * gates)
            kernels.matmul(x, project, unmixed)
            to_beta(x, beta, tracer)
            to_forget(x, forget, tracer)
            kernels.conv(unmixed, taps, no_bias, order, windows, mixed)

            q, k, v = mixed.split(*widths)
            y, out = tracer.like(x, widths[2]), tracer.sum(x, self.hidden)
            q, k = q.heads(len(groups), size), k.heads(len(groups), size)
            v, per_head = v.heads(len(heads), h.width), y.heads(len(heads), h.width)
            rule = DeltaGates(group_of, beta, forget.heads(len(heads), gates), bias, rate, self.floor)
            kernels.delta_scan(q, k, v, rule, order, memory, per_head)
            normalize(per_head, per_head, tracer)
            gate(x, per_head, tracer)
            kernels.matmul(y, mix, out)
            return out

        return Shard(run)
