"""Views that undo what llama.cpp's converter does to a tensor. None reads anything, and none rounds a weight again."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from seamline.checkpoint.gguf.keys import REMEDY
from seamline.checkpoint.weights import Gathered, Plain, Ranges, Weight
from seamline.errors import CheckpointError
from seamline.kernels.formats import FLOAT32, Format

if TYPE_CHECKING:
    from torch import Tensor


def require_rows(weight: Weight, num_rows: int) -> None:
    if weight.shape[0] != num_rows or len(weight.shape) > 2:
        raise wrong_shape(weight)


def wrong_shape(weight: Weight) -> CheckpointError:
    return CheckpointError(
        f"The shape {list(weight.shape)} of {weight.stored_name} does not fit its metadata. {REMEDY}"
    )


def rope_halves(weight: Weight, num_heads: int, head_width: int) -> Weight:
    """Of queries or keys. Rope pairs a head's two halves, and the converter has interleaved them."""
    require_rows(weight, num_heads * head_width)
    starts = range(0, num_heads * head_width, head_width)
    return Gathered(weight, [range(start + half, start + head_width, 2) for start in starts for half in (0, 1)])


def reshaped(weight: Weight, *shape: int) -> Weight:
    """Of floats, to which the converter added axes of length 1, or from which it dropped them. One size may be -1."""
    size, known = math.prod(weight.shape), abs(math.prod(shape))
    shape = tuple(size // known if each == -1 else each for each in shape)
    if shape == weight.shape:
        return weight
    if not isinstance(weight, Plain) or math.prod(shape) != size:
        raise wrong_shape(weight)
    return Plain(weight.stored_name, replace(weight.stored, shape=shape))


def as_convolution(weight: Weight) -> Weight:
    """[channels, 1, taps]."""
    return reshaped(weight, -1, 1, weight.shape[-1])


def less_one(weight: Weight) -> Weight:
    """Of a norm's weight that the model stores less one. Subtracting the converter's 1 and adding ours is exact."""
    return Mapped(weight, lambda values: values - 1)


def log_of_decay(weight: Weight) -> Weight:
    """`A_log` from its exponential, which most architectures store negated."""
    return Mapped(weight, lambda values: values.abs().log())


class Mapped(Weight):
    """A function of each element of a small tensor."""

    def __init__(self, base: Weight, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(base.stored_name, base.shape, base.parts)
        self._base = base
        self._function = function

    @property
    def format(self) -> Format:
        return FLOAT32

    def read(self, ranges: Ranges) -> Tensor:
        return self._function(self._base.read(ranges).float())
