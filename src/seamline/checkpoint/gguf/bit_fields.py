"""Unpacks the fields of ggml's blocks, for many blocks at once.

NumPy is slow along short axes. So arithmetic runs on flat bytes, and runs of bytes move as single opaque items.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seamline.kernels.formats import Format

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Blocks = NDArray[np.void]  # flat, with the fields of one type's C struct

Decode = Callable[[Blocks], tuple[Array, ...]]
"""The codes of some blocks, and then each of the format's planes. All are in order, and may have any shape."""


@dataclass(frozen=True)
class BlockType:
    format: Format
    layout: np.dtype[np.void]
    decode: Decode
    is_widened: bool = False  # whether its codes take more bits in memory than in the file


def layout(**fields: int | str) -> np.dtype[np.void]:
    """A C struct. Each field is so many bytes, or has a NumPy type."""
    return np.dtype([(name, f"V{kind}" if isinstance(kind, int) else kind) for name, kind in fields.items()])


def flat_bytes(field: Array) -> Bytes:
    return np.ascontiguousarray(field).reshape(-1).view(np.uint8)


def unpack(field: Array, bits: int, run: int) -> Bytes:
    """A byte for each code. The lowest bits of each `run` of bytes are the first codes, the next bits follow them."""
    packed = flat_bytes(field)
    run_type = f"u{run}" if run in (1, 2, 4, 8) else f"V{run}"
    codes = np.empty((len(packed) // run, 8 // bits), run_type)
    one_field = np.empty_like(packed)
    for index, shift in enumerate(range(0, 8, bits)):
        shifted = np.right_shift(packed, shift, out=one_field) if shift else packed
        codes[:, index] = np.bitwise_and(shifted, (1 << bits) - 1, out=one_field).view(run_type)
    return flat_bytes(codes)


def unpack_bits(field: Array) -> Bytes:
    """As `unpack` with single bits and a run of 1."""
    return np.unpackbits(flat_bytes(field), bitorder="little")


def join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    """Both are overwritten."""
    high *= 1 << low_bits  # NumPy multiplies bytes faster than it shifts them left
    low |= high
    return low
