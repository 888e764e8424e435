"""`--gather-dtype`: a MoE's input is rounded before it moves, on every layout, so that all layouts agree."""

from dataclasses import replace

from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows, Unfinalized, rounded_bytes
from seamline.planning.declarations import Prologue, Wire
from seamline.planning.numerics import Numerics


def rounding_prologue(hidden: int, numerics: Numerics) -> Prologue | None:
    dtype = numerics.gather_dtype
    if dtype == "auto":
        return None
    return Prologue(dtype, Wire(rounded_bytes(hidden, dtype), "uint8"))


def on_rounded_input(shard: Shard, hidden: int) -> Shard:
    """The shard of a branch that declares `rounding_prologue`, made from one that takes the plain input."""

    def quantize(x: Rows, span: int, tracer: Tracer) -> Rows:
        dtype = tracer.numerics.gather_dtype
        out = tracer.like(x, rounded_bytes(hidden, dtype), "uint8")
        tracer.kernels.quantize(x, dtype, out)
        return out

    def run(x: Rows, tracer: Tracer) -> Rows | Unfinalized:
        dtype = tracer.numerics.gather_dtype
        if dtype == "auto":
            return shard.run(x, tracer)
        dequantized = tracer.like(x, hidden)
        tracer.kernels.dequantize(x, dtype, dequantized)
        return shard.run(dequantized, tracer)

    return replace(shard, run=run, prologue=quantize)
