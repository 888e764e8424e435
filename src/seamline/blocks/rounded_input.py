"""`--gather-dtype`: a MoE's input is rounded before it moves, on every layout, so that all layouts agree."""

from dataclasses import replace

from seamline.kernels.operands import Rows, Unfinalized, rounded_bytes
from seamline.planning.declarations import Prologue, Wire
from seamline.planning.layout import Layout
from seamline.stream.microbatch import Microbatch
from seamline.stream.stage import Shard


def rounding_prologue(hidden: int, layout: Layout) -> Prologue | None:
    format = layout.gather_dtype
    return None if format == "auto" else Prologue(format, Wire(rounded_bytes(hidden, format), "uint8"))


def on_rounded_input(shard: Shard, hidden: int, layout: Layout) -> Shard:
    """The shard of a branch that declares `rounding_prologue`."""
    format = layout.gather_dtype

    def prologue(x: Rows, span: int, step: Microbatch) -> Rows:
        out = step.like(x, rounded_bytes(hidden, format), "uint8")
        step.kernels.quantize(x, format, out)
        return out

    def run(x: Rows, step: Microbatch) -> Rows | Unfinalized:
        widened = step.like(x, hidden)
        step.kernels.dequantize(x, format, widened)
        return shard.run(widened, step)

    return shard if format == "auto" else replace(shard, run=run, prologue=prologue)
