"""ggml's block types that stay as narrow as the file has them. Fields are named as in ggml's structs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from seamline.checkpoint.gguf.bit_fields import (
    Array,
    Blocks,
    BlockType,
    Decode,
    flat_bytes,
    join,
    layout,
    unpack,
    unpack_bits,
)
from seamline.kernels.formats import MXFP4, NVFP4, Format, Scales, integers

BLOCK_TYPES: dict[str, BlockType] = {}

HALF = "<f2"
PER_BLOCK = Scales("float16", 32)
PER_SUPER_BLOCK = Scales("float16", 256)
IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_E4M3_NAN = 0x7F


def _block_type(format: Format, **fields: int | str) -> Callable[[Decode], Decode]:
    def register(decode: Decode) -> Decode:
        BLOCK_TYPES[format.name] = BlockType(format, layout(**fields), decode)
        return decode

    return register


def _with_minima(name: str, bits: int, *levels: Scales) -> Format:
    return Format(name, "integer", bits, scales=levels, minima=levels)


def _by_table(name: str, *levels: Scales) -> Format:
    return Format(name, "integer", 4, table=IQ4_TABLE, scales=levels)


# Blocks of 32.


@_block_type(integers("Q8_0", 8, PER_BLOCK), d=HALF, qs=32)
def _q8_0(blocks: Blocks) -> tuple[Array, ...]:
    return flat_bytes(blocks["qs"]) ^ 0x80, blocks["d"]  # a signed byte plus 128


@_block_type(integers("Q4_0", 4, PER_BLOCK), d=HALF, qs=16)
@_block_type(_by_table("IQ4_NL", PER_BLOCK), d=HALF, qs=16)
@_block_type(MXFP4, d="u1", qs=16)
def _q4_0(blocks: Blocks) -> tuple[Array, ...]:
    return unpack(blocks["qs"], 4, run=16), blocks["d"]


@_block_type(_with_minima("Q4_1", 4, PER_BLOCK), d=HALF, m=HALF, qs=16)
def _q4_1(blocks: Blocks) -> tuple[Array, ...]:
    return *_q4_0(blocks), -blocks["m"]  # ggml adds its minimum


@_block_type(integers("Q5_0", 5, PER_BLOCK), d=HALF, qh=4, qs=16)
def _q5_0(blocks: Blocks) -> tuple[Array, ...]:
    return join(unpack(blocks["qs"], 4, run=16), unpack_bits(blocks["qh"]), 4), blocks["d"]


@_block_type(_with_minima("Q5_1", 5, PER_BLOCK), d=HALF, m=HALF, qh=4, qs=16)
def _q5_1(blocks: Blocks) -> tuple[Array, ...]:
    return *_q5_0(blocks), -blocks["m"]


# Super-blocks of 256, whose blocks have small integer scales.


@_block_type(_with_minima("Q2_K", 2, Scales("uint4", 16), PER_SUPER_BLOCK), scales=16, qs=64, d=HALF, dmin=HALF)
def _q2_k(blocks: Blocks) -> tuple[Array, ...]:
    both = flat_bytes(blocks["scales"])
    return unpack(blocks["qs"], 2, run=32), both & 15, blocks["d"], both >> 4, blocks["dmin"]


@_block_type(integers("Q3_K", 3, Scales("int8", 16), PER_SUPER_BLOCK), qh=32, qs=64, scales_l=8, scales_h=4, d=HALF)
def _q3_k(blocks: Blocks) -> tuple[Array, ...]:
    codes = join(unpack(blocks["qs"], 2, run=32), unpack(blocks["qh"], 1, run=32), 2)
    scales = join(unpack(blocks["scales_l"], 4, run=8), unpack(blocks["scales_h"], 2, run=4), 4)
    return codes, scales.view(np.int8) - 32, blocks["d"]


@_block_type(_with_minima("Q4_K", 4, Scales("uint8", 32), PER_SUPER_BLOCK), d=HALF, dmin=HALF, scales="3<u4", qs=128)
def _q4_k(blocks: Blocks) -> tuple[Array, ...]:
    """Eight scales and eight minima of 6 bits share three words, which are taken apart four bytes at a time."""
    first_scales, first_minima, low_bits = blocks["scales"].T

    def eight(first: Array, last_low_bits: Array) -> Array:
        last = (last_low_bits & 0x0F0F0F0F) | ((first >> 2) & 0x30303030)
        return flat_bytes(np.stack([first & 0x3F3F3F3F, last], axis=1))

    scales, minima = eight(first_scales, low_bits), eight(first_minima, low_bits >> 4)
    return unpack(blocks["qs"], 4, run=32), scales, blocks["d"], minima, blocks["dmin"]


@_block_type(
    _with_minima("Q5_K", 5, Scales("uint8", 32), PER_SUPER_BLOCK), d=HALF, dmin=HALF, scales="3<u4", qh=32, qs=128
)
def _q5_k(blocks: Blocks) -> tuple[Array, ...]:
    low_bits, *planes = _q4_k(blocks)
    return join(low_bits, unpack(blocks["qh"], 1, run=32), 4), *planes


@_block_type(integers("Q6_K", 6, Scales("int8", 16), PER_SUPER_BLOCK), ql=128, qh=64, scales=16, d=HALF)
def _q6_k(blocks: Blocks) -> tuple[Array, ...]:
    codes = join(unpack(blocks["ql"], 4, run=64), unpack(blocks["qh"], 2, run=32), 4)
    return codes, flat_bytes(blocks["scales"]).view(np.int8), blocks["d"]


@_block_type(_by_table("IQ4_XS", Scales("int8", 32), PER_SUPER_BLOCK), d=HALF, scales_h=2, scales_l=4, qs=128)
def _iq4_xs(blocks: Blocks) -> tuple[Array, ...]:
    scales = join(unpack(blocks["scales_l"], 4, run=1), unpack(blocks["scales_h"], 2, run=1), 4)
    return unpack(blocks["qs"], 4, run=16), scales.view(np.int8) - 32, blocks["d"]


# The scale of the whole matrix is a tensor of its own, which `NvFp4Weight` adds.
@_block_type(replace(NVFP4, scales=NVFP4.scales[:1]), d=4, qs=32)
def _nvfp4(blocks: Blocks) -> tuple[Array, ...]:
    scales = flat_bytes(blocks["d"]) & 0x7F  # they have no sign
    scales[scales == _E4M3_NAN] = 0  # as ggml reads it
    return unpack(blocks["qs"], 4, run=8), scales
