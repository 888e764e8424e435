"""`--gather-dtype`: a MoE's input is rounded before it moves, on every layout, so that all layouts agree."""

from dataclasses import replace

from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows, Unfinalized, rounded_bytes
from seamline.planning.declarations import Prologue, Wire
from seamline.planning.numerics import Numerics


def rounding_prologue(hidden: int, numerics: Numerics) -> Prologue | None:
    format = numerics.gather_dtype
    return None if format == "auto" else Prologue(format, Wire(rounded_bytes(hidden, format), "uint8"))


def on_rounded_input(shard: Shard, hidden: int) -> Shard:
    """The shard of a branch that declares `rounding_prologue`."""

    def prologue(x: Rows, span: int, tracer: Tracer) -> Rows:
        format = tracer.numerics.gather_dtype
        out = tracer.like(x, rounded_bytes(hidden, format), "uint8")
        tracer.kernels.quantize(x, format, out)
        return out

    def run(x: Rows, tracer: Tracer) -> Rows | Unfinalized:
        format = tracer.numerics.gather_dtype
        if format == "auto":
            return shard.run(x, tracer)
        widened = tracer.like(x, hidden)
        tracer.kernels.dequantize(x, format, widened)
        return shard.run(widened, tracer)

    return replace(shard, run=run, prologue=prologue)
