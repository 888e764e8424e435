"""The values in a box of a view, mapped from its file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from seamline.checkpoint.header import EXPONENTS, FP8
from seamline.checkpoint.spelling import View
from seamline.errors import CheckpointError

if TYPE_CHECKING:
    import torch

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

    stored = view.stored
    dtype = _dtype(view)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = sum(part[0] * stride for part, stride in zip(ranges, strides, strict=True))
    last = sum(part[-1] * stride for part, stride in zip(ranges, strides, strict=True))
    begin, end = (stored.offset_bytes + element * dtype.itemsize for element in (first, last + 1))
    span = torch.frombuffer(mapped(view, begin, end), dtype=torch.uint8)
    if begin % dtype.itemsize:  # Early writers did not pad the header.
        span = span.clone()
    return span.view(dtype).as_strided(tuple(map(len, ranges)), strides)


def mapped(view: View, begin: int, end: int) -> memoryview:
    lead = begin % mmap.ALLOCATIONGRANULARITY
    try:
        with view.stored.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), lead + end - begin, access=mmap.ACCESS_COPY, offset=begin - lead)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"Cannot read {view.stored_name} from {view.stored.path}: {error}. "
            "Start again once nothing is changing the file."
        ) from None
    return memoryview(pages)[lead:]
