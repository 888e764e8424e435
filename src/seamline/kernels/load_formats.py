"""The formats to which `--quantization` rounds. `grain` is that of inputs that ranks share, or `WHOLE`.

No block crosses a grain, so every layout rounds to the same weights.
"""

from dataclasses import replace

from seamline.kernels.formats import Format, Scales, fp8, integers

# Weights crowd around zero, and so do these levels, which a local search fitted to a model's. They lie within 32 of
# zero, which lets the kernels add a block's products in 16 bits.
INT4_TABLE = (-32, -26, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 20, 25)

_TWO_LEVELS = (Scales("int8", 32), Scales("bfloat16", 256))


def int4(grain: int) -> Format:
    return _for_grain(Format("int4", "integer", 4, table=INT4_TABLE, scales=_TWO_LEVELS), grain)


def int6(grain: int) -> Format:
    return _for_grain(integers("int6", 6, *_TWO_LEVELS), grain)


def int8(grain: int) -> Format:
    return _for_grain(integers("int8", 8, Scales("bfloat16", 32)), grain)


def fp8_at_load(grain: int) -> Format:
    return fp8(128).aligned(grain)


def _for_grain(format: Format, grain: int) -> Format:
    return replace(format.aligned(grain), rounds_inputs=True)
