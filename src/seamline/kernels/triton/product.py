"""One tile of `x @ weights.T`, for dense matrices and experts alike.

The weights are the left operand. A tile of 64 outputs thus suits Hopper's warp-group instruction however few the
rows, and an output is summed by the same instruction in the same order in every tile shape.
"""

from math import inf
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seamline.kernels.fp8 import fp8_block, planes_of
from seamline.kernels.operands import Activation, Matrix
from seamline.kernels.reference.kernels import held_dtype
from seamline.kernels.triton.launch import LEAST_DOT, language_type, padded
from seamline.kernels.triton.tiles import applied, as_grain, at_least, at_most

FEW_ROWS = 32  # up to here a product waits for its weights, and wants many programs with deep pipelines
RANKS = tl.constexpr(32)  # of an adapter, in one pass over the inputs
PIPELINE_BYTES = 160 << 10


class Weights(NamedTuple):
    """A stack [slots, outputs, inputs], with FP8's scales [slots, outputs, blocks]. One matrix serves every slot."""

    data: Tensor
    stride: int
    inputs: int
    scales: Tensor | None
    scales_stride: int
    block: tl.constexpr

    @classmethod
    def of(cls, matrix: Matrix) -> "Weights":
        stacked = len(matrix.data) > 1
        if block := fp8_block(matrix.format):
            planes = planes_of(matrix)
            codes, scales = ((plane, plane.stride(0) * stacked) for plane in (planes.codes, planes.scales))
            return cls(*codes, matrix.inputs, *scales, tl.constexpr(block))
        dtype = held_dtype(matrix.format)
        data = matrix.data.view(dtype) if matrix.data.numel() else matrix.data.new_empty(0, dtype=dtype)
        return cls(data, data.stride(0) * stacked, matrix.inputs, None, 0, tl.constexpr(0))


class Users(NamedTuple):
    """The rows whose entry in `adapters` is `number`."""

    adapters: Tensor
    number: int


def terms_of(matrix: Matrix, adapters: Tensor | None) -> tuple[tuple[Users, Weights, Weights], ...] | None:
    """Each term's users, `lora_a` and `lora_b`."""
    terms = []
    for number, term in enumerate(matrix.terms, 1):
        if term:
            assert adapters is not None
            terms.append((Users(adapters, number), Weights.of(term.lora_a), Weights.of(term.lora_b)))
    return tuple(terms) or None


class Ending(NamedTuple):
    """What a `Matrix` does to its product. None stands for whatever has no effect."""

    width: int
    terms: tl.constexpr  # how many
    scale: Tensor | None
    bias: Tensor | None
    function: tl.constexpr
    gated: tl.constexpr
    slope: float
    cap: float | None
    up_cap: float | None
    limit: float | None
    limit_after: tl.constexpr
    up_offset: float

    @classmethod
    def of(cls, matrix: Matrix) -> "Ending":
        a = matrix.activation or Activation("identity", gated=False)
        cap, up_cap, limit = (None if bound == inf else float(bound) for bound in (a.cap, a.up_cap, a.limit))
        function, gated, after = map(tl.constexpr, (a.function, a.gated, a.limit_after))
        shape = function, gated, float(a.slope), cap, up_cap, limit, after, float(a.up_offset)
        return cls(matrix.width, tl.constexpr(sum(map(bool, matrix.terms))), matrix.scale, matrix.bias, *shape)


class Product(NamedTuple):
    """A `Matrix` as a kernel takes it, but for its terms."""

    weights: Weights
    ending: Ending

    @classmethod
    def of(cls, matrix: Matrix) -> "Product":
        return cls(Weights.of(matrix), Ending.of(matrix))


class Tiling(NamedTuple):
    rows: int
    outputs: int
    options: dict[str, object]  # of the launch

    @classmethod
    def of(cls, matrix: Matrix, rows: int, operand: torch.dtype, out: torch.dtype) -> "Tiling":
        """For about so many rows to each matrix."""
        grain = matrix.grain if out == torch.float64 else 0
        rows = min(padded(rows, LEAST_DOT), FEW_ROWS if any(matrix.terms) else 64 if grain else 128)
        if operand == torch.float32:  # no tensor cores, and the compiler unrolls every multiply-add
            rows = outputs = min(rows, 64)
            depth = 2048 // rows
        elif rows <= FEW_ROWS:
            outputs, depth = 64, 128
        else:
            outputs, depth = 128, 128 if grain else 64
        depth = min(depth, padded(grain, LEAST_DOT)) if grain else depth
        if 0 < (fp8_block(matrix.format) or 0) < depth:  # then a scale for each weight waits in shared memory too
            depth = min(depth, 64)
        stage = depth * (outputs * (2 if matrix.width < matrix.outputs else 1) + max(rows, 32)) * operand.itemsize
        options = {"OPERAND": language_type(operand), "GRAIN": grain, "ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth}
        stages = max(3, min(5, PIPELINE_BYTES // stage))
        return cls(rows, outputs, options | {"num_warps": 8 if outputs == 128 else 4, "num_stages": stages})


@triton.jit
def _capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is not None:
        x = cap * (2 * tl.sigmoid(2 * x / cap) - 1)
    return x


@triton.jit
def _shifted(y: tl.tensor, ending: Ending, output: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if ending.scale is not None:
        y *= tl.load(ending.scale + output, mask)
    if ending.bias is not None:
        y += tl.load(ending.bias + output, mask)
    return y


@triton.jit
def ended(y: tl.tensor, up: tl.tensor, ending: Ending, output: tl.tensor) -> tl.tensor:
    """Scale, bias and activation. `up` counts only if the matrix is gated."""
    y = _shifted(y, ending, output, output < ending.width)
    if ending.limit is not None and not ending.limit_after:
        y = at_most(y, ending.limit)
    if ending.function == "identity":
        y = _capped(y, ending.cap)
    elif ending.function == "silu":
        y = _capped(y, ending.cap) * tl.sigmoid(ending.slope * y)
    else:
        y = applied(y, ending.function)
    if ending.limit is not None and ending.limit_after:
        y = at_most(y, ending.limit)
    if ending.gated:
        up = _capped(_shifted(up, ending, ending.width + output, output < ending.width), ending.up_cap)
        if ending.limit is not None:
            up = at_least(at_most(up, ending.limit), -ending.limit)
        y *= up + ending.up_offset
    return y


@triton.jit
def _weights_at(
    weights: Weights, slot: tl.tensor, output: tl.tensor, first: tl.tensor, mask: tl.tensor, WHOLE: tl.constexpr
) -> tl.tensor:
    """A tile from input `first` on. It is WHOLE if that is a multiple of its depth."""
    column = first + tl.arange(0, mask.shape[1])[None, :]
    tile = tl.load(weights.data + slot * weights.stride + output * weights.inputs + column, mask, 0.0)
    if weights.scales is not None:
        scales = weights.scales + slot * weights.scales_stride + output * tl.cdiv(weights.inputs, weights.block)
        if WHOLE and weights.block >= mask.shape[1]:
            tile = tile.to(tl.float32) * tl.load(scales + first // weights.block, first < weights.inputs, 0.0)
        else:
            tile = tile.to(tl.float32) * tl.load(scales + column // weights.block, mask, 0.0)
    return tile


@triton.jit
def _summed(
    x: tl.tensor,
    live: tl.tensor,
    weights: Weights,
    slot: tl.tensor,
    output: tl.tensor,
    up_offset: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    OPERAND: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums [outputs, rows] over so many inputs, and with an `up_offset` those of the outputs so much further on."""
    y = tl.zeros((output.shape[0], x.shape[0]), tl.float32)
    up = tl.zeros_like(y)
    for step in range(0, length, DEPTH):
        offset = step + tl.arange(0, DEPTH)[None, :]
        inside = (offset < length) & (start + offset < weights.inputs)
        inputs = tl.trans(tl.load(x[:, None] + start + offset, live[:, None] & inside, 0.0).to(OPERAND))
        tile = _weights_at(weights, slot, output, start + step, inside, WHOLE)
        y = tl.dot(tile.to(OPERAND), inputs, y, input_precision="ieee")
        if up_offset is not None:
            tile = _weights_at(weights, slot, up_offset + output, start + step, inside, WHOLE)
            up = tl.dot(tile.to(OPERAND), inputs, up, input_precision="ieee")
    return y, up


@triton.jit
def _part(
    x: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    product: Product,
    terms: tl.tuple,
    slot: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    OPERAND: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """The result [outputs, rows] of so many inputs: all of them, or one grain."""
    up_offset = product.ending.width if product.ending.gated else None
    y, up = _summed(x, live, product.weights, slot, output, up_offset, start, length, OPERAND, DEPTH, WHOLE)
    for index in tl.static_range(product.ending.terms):
        users, lora_a, lora_b = terms[index]
        own = tl.load(users.adapters + row, live, 0) == users.number
        for first in range(0, lora_b.inputs * tl.max(own.to(tl.int32)), RANKS):
            rank = first + tl.arange(0, RANKS)
            read = tl.minimum(rank, lora_b.inputs - 1)[:, None]
            latent = _summed(x, own, lora_a, slot, read, None, start, length, OPERAND, DEPTH, WHOLE)[0]
            tile = _weights_at(lora_b, slot, output, first, rank[None, :] < lora_b.inputs, True)
            y = tl.where(own[None, :], tl.dot(tile.to(tl.float32), latent, y, input_precision="ieee"), y)
            if up_offset is not None:
                tile = _weights_at(lora_b, slot, up_offset + output, first, rank[None, :] < lora_b.inputs, True)
                up = tl.where(own[None, :], tl.dot(tile.to(tl.float32), latent, up, input_precision="ieee"), up)
    return ended(y, up, product.ending, output)


@triton.jit
def multiply(
    x: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    product: Product,
    terms: tl.tuple,
    slot: tl.tensor,
    output: tl.tensor,
    limit: tl.tensor,
    OPERAND: tl.constexpr,
    GRAIN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write `factor` times the columns `output` of one matrix's result. `x` and `out` point at each row's start."""
    slot, width, inputs = slot.to(tl.int64), product.ending.width, product.weights.inputs
    read = tl.minimum(output, width - 1).to(tl.int64)[:, None]  # an output beyond the last repeats it, and is dropped
    if GRAIN > 0:
        result = tl.zeros((output.shape[0], x.shape[0]), tl.float64)
        for start in range(0, inputs, GRAIN):
            grain = _part(x, row, live, product, terms, slot, read, start, GRAIN, OPERAND, DEPTH, GRAIN % DEPTH == 0)
            result += as_grain(grain * factor, limit, tl.float64)
    else:
        result = _part(x, row, live, product, terms, slot, read, 0, inputs, OPERAND, DEPTH, True) * factor
    tl.store(out[None, :] + output[:, None], result, live[None, :] & (output[:, None] < width))
