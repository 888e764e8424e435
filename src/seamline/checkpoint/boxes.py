"""Reads a box of a tensor, which is one range on each axis, from its file."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from seamline.checkpoint.header import BYTE_DTYPES, StoredTensor

if TYPE_CHECKING:
    import torch

SCRATCH_BYTES = 1 << 20  # for rows of which only some columns are kept. It stays in the CPU's cache.

_TORCH_DTYPE_NAMES = {"I32": "int32", "I64": "int64"} | dict.fromkeys(BYTE_DTYPES, "uint8")


def read_box(stored: StoredTensor, ranges: tuple[range, ...]) -> torch.Tensor:
    """No range may be empty. Numbers of 8 bits come as their bytes."""
    import torch

    dtype: torch.dtype = getattr(torch, _TORCH_DTYPE_NAMES.get(stored.dtype, stored.dtype))
    extent = _extent(ranges)
    box_bytes = torch.empty(math.prod(extent) * dtype.itemsize, dtype=torch.uint8, device="cpu")
    # With the bytes of an element as one more axis, every type is read alike.
    _read_bytes(stored, (*stored.shape, dtype.itemsize), (*ranges, range(dtype.itemsize)), box_bytes.numpy())
    return box_bytes.view(dtype).view(extent)


def _read_bytes(
    stored: StoredTensor, shape: tuple[int, ...], ranges: tuple[range, ...], out: NDArray[np.uint8]
) -> None:
    """Whole rows are read even where few columns are kept, since a disk is fastest when it is read in order."""
    rows = ranges[0]
    row_bytes = math.prod(shape[1:])
    keeps_whole_rows = len(out) == len(rows) * row_bytes
    if keeps_whole_rows:
        stored.file.read_into(out.data, stored.offset_bytes + rows.start * row_bytes)
        return

    columns = tuple(slice(part.start, part.stop) for part in ranges[1:])
    out = out.reshape(_extent(ranges))
    rows_per_read = min(len(rows), max(1, SCRATCH_BYTES // row_bytes))
    scratch = np.empty((rows_per_read, *shape[1:]), np.uint8)
    for first in range(0, len(rows), rows_per_read):
        whole_rows = scratch[: len(rows) - first]
        stored.file.read_into(whole_rows.reshape(-1).data, stored.offset_bytes + rows[first] * row_bytes)
        out[first : first + rows_per_read] = whole_rows[:, *columns]


def _extent(ranges: tuple[range, ...]) -> tuple[int, ...]:
    return tuple(len(part) for part in ranges)
