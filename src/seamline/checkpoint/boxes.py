"""The values in a box of a view, read from its file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from seamline.checkpoint.header import EXPONENTS, FP8, Stored
from seamline.checkpoint.weight_names import View

if TYPE_CHECKING:
    import torch

SCRATCH_BYTES = 1 << 20  # for rows of which only some columns are kept. It stays in the CPU's cache.

_IN_TORCH = {FP8: "float8_e4m3fn"} | dict.fromkeys(EXPONENTS, "float8_e8m0fnu")


def values_in(view: View, shape: tuple[int, ...], ranges: tuple[range, ...]) -> torch.Tensor:
    """`shape` is the view's, but for any axes of length 1."""
    import torch

    if not all(ranges):
        return torch.empty(tuple(map(len, ranges)), dtype=_dtype(view))
    if view.runs is None and not view.transposed:
        return _box(view, shape, ranges)
    order, parts = -1 if view.transposed else 1, []
    for rows in stored_rows(view, ranges[0]):
        box = _box(view, view.stored.shape, (rows, *ranges[1:])[::order])
        parts.append(box.T if view.transposed else box)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def stored_rows(view: View, rows: range) -> Iterator[range]:
    """Where some consecutive rows of a view lie in the stored tensor, or in its transpose."""
    first = 0
    for run in view.runs or (range(view.shape[0]),):
        if part := run[max(rows.start - first, 0) : max(rows.stop - first, 0)]:
            yield part
        first += len(run)


def _dtype(view: View) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, _IN_TORCH.get(view.stored.dtype, view.stored.dtype))
    return dtype


def _box(view: View, shape: tuple[int, ...], ranges: tuple[range, ...]) -> torch.Tensor:
    import torch

    dtype = _dtype(view)
    extent = tuple(map(len, ranges))
    box = torch.empty(math.prod(extent) * dtype.itemsize, dtype=torch.uint8, device="cpu")
    # With the bytes of an element as one more axis, every type is read alike.
    _read_box(view.stored, (*shape, dtype.itemsize), (*ranges, range(dtype.itemsize)), box.numpy())
    return box.view(dtype).view(extent)


def _read_box(stored: Stored, shape: tuple[int, ...], ranges: tuple[range, ...], out: NDArray[np.uint8]) -> None:
    """Whole rows are read even where few columns are kept, since a disk is fastest when it is read in order."""
    rows, row_bytes = ranges[0], math.prod(shape[1:])
    if len(out) == len(rows) * row_bytes:
        stored.file.read_into(out.data, stored.offset_bytes + rows.start * row_bytes)
        return
    columns = tuple(slice(part.start, part.stop) for part in ranges[1:])
    out = out.reshape(tuple(map(len, ranges)))
    at_once = min(len(rows), max(1, SCRATCH_BYTES // row_bytes))
    scratch = np.empty((at_once, *shape[1:]), np.uint8)
    for first in range(0, len(rows), at_once):
        whole_rows = scratch[: len(rows) - first]
        stored.file.read_into(whole_rows.reshape(-1).data, stored.offset_bytes + rows[first] * row_bytes)
        out[first : first + at_once] = whole_rows[:, *columns]
