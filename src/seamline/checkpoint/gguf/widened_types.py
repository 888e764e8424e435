"""ggml's block types of one to three bits, which no kernel multiplies. They are widened without loss.

An I-quant indexes a grid of vectors, but all of those are made of at most 16 numbers. So each weight becomes a code of
4 bits into a table of them. The grids come from the `gguf` package.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from seamline.checkpoint.gguf.bit_fields import (
    Array,
    Blocks,
    BlockType,
    Bytes,
    Decode,
    flat_bytes,
    layout,
    unpack,
    unpack_bits,
)
from seamline.checkpoint.gguf.block_types import HALF, PER_SUPER_BLOCK
from seamline.kernels.formats import Format, Scales

WIDENED_TYPES: dict[str, BlockType] = {}

_SIGN_BIT = 8  # of a code. The other three bits choose a magnitude
_IQ2_MAGNITUDES = (8, 25, 43)
_IQ1_TABLE = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)  # -1, 0 and 1, plus or minus an eighth


def _widened(format: Format, is_widened: bool = True, **fields: int | str) -> Callable[[Decode], Decode]:
    def register(decode: Decode) -> Decode:
        WIDENED_TYPES[format.name] = BlockType(format, layout(**fields), decode, is_widened)
        return decode

    return register


def _i_quant(name: str, table: tuple[int, ...], unit: float, block: int) -> Format:
    """A block's scale is an odd number below 32."""
    return Format(name, "integer", 4, table=table, unit=unit, scales=(Scales("uint8", block), PER_SUPER_BLOCK))


def _signed(*magnitudes: int) -> tuple[int, ...]:
    positive = magnitudes + (0,) * (_SIGN_BIT - len(magnitudes))
    return positive + tuple(-magnitude for magnitude in positive)


@_widened(_i_quant("IQ2_XXS", _signed(*_IQ2_MAGNITUDES), 1 / 8, 32), d=HALF, qs=64)
def _iq2_xxs(blocks: Blocks) -> tuple[Array, ...]:
    indices, signs_and_scale = flat_bytes(blocks["qs"]).view("<u4").reshape(-1, 2).T
    return _with_signs_and_scale(_look_up("IQ2_XXS", flat_bytes(indices)), signs_and_scale, blocks)


@_widened(_i_quant("IQ2_XS", _signed(*_IQ2_MAGNITUDES), 1 / 8, 16), d=HALF, qs=64, scales=8)
def _iq2_xs(blocks: Blocks) -> tuple[Array, ...]:
    words = flat_bytes(blocks["qs"]).view("<u2")
    codes = _with_signs(_look_up("IQ2_XS", words & 511), _with_parity(words >> 9))
    return codes, _odd(unpack(blocks["scales"], 4, run=1)), blocks["d"]


@_widened(_i_quant("IQ2_S", _signed(*_IQ2_MAGNITUDES), 1 / 8, 16), d=HALF, qs=32, signs=32, qh=8, scales=8)
def _iq2_s(blocks: Blocks) -> tuple[Array, ...]:
    indices = _index(blocks["qs"], unpack(blocks["qh"], 2, run=1))
    codes = _with_signs(_look_up("IQ2_S", indices), blocks["signs"])
    return codes, _odd(unpack(blocks["scales"], 4, run=1)), blocks["d"]


@_widened(_i_quant("IQ3_XXS", _signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, 32), d=HALF, qs=64, scales=32)
def _iq3_xxs(blocks: Blocks) -> tuple[Array, ...]:
    magnitudes = _look_up("IQ3_XXS", flat_bytes(blocks["qs"]))
    return _with_signs_and_scale(magnitudes, flat_bytes(blocks["scales"]).view("<u4"), blocks)


@_widened(_i_quant("IQ3_S", _signed(*range(1, 16, 2)), 1, 32), d=HALF, qs=64, qh=8, signs=32, scales=4)
def _iq3_s(blocks: Blocks) -> tuple[Array, ...]:
    indices = _index(blocks["qs"], unpack_bits(blocks["qh"]))
    codes = _with_signs(_look_up("IQ3_S", indices), blocks["signs"])
    return codes, _odd(unpack(blocks["scales"], 4, run=1)), blocks["d"]


@_widened(_i_quant("IQ1_S", _IQ1_TABLE, 1 / 8, 32), d=HALF, qs=32, qh=16)
def _iq1_s(blocks: Blocks) -> tuple[Array, ...]:
    """A word has the high bits of four indices, then a scale, and last the sign of the eighth."""
    words = flat_bytes(blocks["qh"]).view("<u2")
    indices = _index(blocks["qs"], _fields(words, bits=3))
    signs = np.repeat((words >> 15).astype(np.uint8) * 0xFF, 4)
    return _with_signs(_look_up("IQ1_S", indices), signs), _odd((words >> 12) & 7), blocks["d"]


@_widened(_i_quant("IQ1_M", _IQ1_TABLE, 1 / 8, 16), qs=32, qh=16, scales=8)
def _iq1_m(blocks: Blocks) -> tuple[Array, ...]:
    """A word has four scales, and then four bits of the super-block's."""
    nibbles = unpack(blocks["qh"], 4, run=1)
    codes = _with_signs(_look_up("IQ1_S", _index(blocks["qs"], nibbles & 7)), (nibbles >> 3) * 0xFF)
    words = flat_bytes(blocks["scales"]).view("<u2")
    quarters = (words.reshape(-1, 4) >> 12) << np.array([0, 4, 8, 12], np.uint16)
    return codes, _odd(_fields(words, bits=3)), quarters.sum(axis=1, dtype=np.uint16).view(HALF)


@_widened(Format("TQ1_0", "integer", 2, zero=1, scales=(PER_SUPER_BLOCK,)), first=32, second=16, last=4, d=HALF)
def _tq1_0(blocks: Blocks) -> tuple[Array, ...]:
    """A byte is a fraction in base 3, with five digits or four."""
    digits = []
    for field, count in (("first", 5), ("second", 5), ("last", 4)):
        fractions = flat_bytes(blocks[field]).reshape(len(blocks), -1)
        for _ in range(count):
            digits.append((fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8))
            fractions = fractions * 3  # which drops that digit
    return np.concatenate(digits, axis=1), blocks["d"]


@_widened(Format("TQ2_0", "integer", 2, zero=1, scales=(PER_SUPER_BLOCK,)), is_widened=False, qs=64, d=HALF)
def _tq2_0(blocks: Blocks) -> tuple[Array, ...]:
    return unpack(blocks["qs"], 2, run=32), blocks["d"]


def _look_up(name: str, indices: Array) -> Bytes:
    return flat_bytes(_grid(name).take(indices))


@cache
def _grid(name: str) -> Array:
    """Each vector as one integer, with a byte for each of its numbers: how many smaller ones the grid has."""
    import gguf

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    codes = np.searchsorted(quant.grid_map, quant.grid).astype(np.uint8)
    return flat_bytes(codes).view(f"u{codes.shape[-1]}")


def _index(low_bytes: Array, high_bits: Array) -> Array:
    return flat_bytes(low_bytes) | (high_bits.astype(np.uint16) << 8)


def _fields(words: Array, bits: int) -> Array:
    """The four lowest of each word."""
    return np.stack([(words >> (index * bits)) & ((1 << bits) - 1) for index in range(4)], axis=1).reshape(-1)


def _with_signs(magnitudes: Bytes, sign_bits: Array) -> Bytes:
    return magnitudes | (unpack_bits(sign_bits) * _SIGN_BIT)


def _with_parity(seven_bits: Array) -> Bytes:
    """The eighth sign makes the number of negative weights even."""
    with_eighth = np.array([bits | (bits.bit_count() % 2) << 7 for bits in range(128)], np.uint8)
    return with_eighth.take(seven_bits)


def _with_signs_and_scale(magnitudes: Bytes, words: Array, blocks: Blocks) -> tuple[Array, ...]:
    """A word has four times seven signs, and then a scale."""
    return _with_signs(magnitudes, _with_parity(_fields(words, bits=7))), _odd(words >> 28), blocks["d"]


def _odd(scales: Array) -> Bytes:
    return scales.astype(np.uint8) * 2 + 1
