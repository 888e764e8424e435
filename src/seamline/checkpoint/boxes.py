"""Reads a box of a tensor, which is one range on each axis, from its file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from seamline.checkpoint.header import E8M0_DTYPES, FP8, StoredTensor
from seamline.checkpoint.weight_names import View

if TYPE_CHECKING:
    import torch

SCRATCH_BYTES = 1 << 20  # for rows of which only some columns are kept. It stays in the CPU's cache.

_TORCH_DTYPE_NAMES = {FP8: "float8_e4m3fn"} | dict.fromkeys(E8M0_DTYPES, "float8_e8m0fnu")


def read_box(view: View, shape: tuple[int, ...], ranges: tuple[range, ...]) -> torch.Tensor:
    """The values of a view within `ranges`. `shape` is the view's, but for any axes of length 1."""
    import torch

    if not all(ranges):
        return torch.empty(_extent(ranges), dtype=_torch_dtype(view.stored))
    if view.row_ranges is None and not view.transposed:
        return _read_stored_box(view.stored, shape, ranges)

    parts = []
    for rows in stored_row_ranges(view, ranges[0]):
        part_ranges = (rows, *ranges[1:])
        if view.transposed:
            parts.append(_read_stored_box(view.stored, view.stored.shape, part_ranges[::-1]).T)
        else:
            parts.append(_read_stored_box(view.stored, view.stored.shape, part_ranges))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def stored_row_ranges(view: View, rows: range) -> Iterator[range]:
    """Where some consecutive rows of a view lie in the stored tensor, or in its transpose."""
    rows_before = 0
    for row_range in view.row_ranges or (range(view.shape[0]),):
        start = max(rows.start - rows_before, 0)
        stop = max(rows.stop - rows_before, 0)
        overlap = row_range[start:stop]
        if overlap:
            yield overlap
        rows_before += len(row_range)


def _read_stored_box(stored: StoredTensor, shape: tuple[int, ...], ranges: tuple[range, ...]) -> torch.Tensor:
    import torch

    dtype = _torch_dtype(stored)
    extent = _extent(ranges)
    box_bytes = torch.empty(math.prod(extent) * dtype.itemsize, dtype=torch.uint8, device="cpu")
    # With the bytes of an element as one more axis, every type is read alike.
    _read_bytes(stored, (*shape, dtype.itemsize), (*ranges, range(dtype.itemsize)), box_bytes.numpy())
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


def _torch_dtype(stored: StoredTensor) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, _TORCH_DTYPE_NAMES.get(stored.dtype, stored.dtype))
    return dtype
