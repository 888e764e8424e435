"""Matmuls and experts. PyTorch does a plain dense matmul; FP8, stacks and all of exact mode use `product`."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from seamline.kernels.fp8 import fp8_block
from seamline.kernels.operands import Matrix, Rows, Unfinalized
from seamline.kernels.triton.launch import LEAST_DOT, TILE_ELEMENTS, Launcher, View, padded
from seamline.kernels.triton.product import Ending, Product, Tiling, ended, multiply, terms_of
from seamline.kernels.triton.tiles import at, tile_of

UNSORTED_ROWS = 4  # up to here, rows share too few experts for sorting to pay
NEIGHBOURS = tl.constexpr(8)  # tiles of rows that go through the weights together, for the L2 cache's sake


class MatmulKernels(Launcher):
    def matmul(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        if not out.data.numel():
            return
        product, terms, operand = Product.of(matrix), terms_of(matrix, x.adapters), self._operand(matrix)
        weights = product.weights.data
        plain = x.data.ndim == 2 and out.data.dtype == torch.float32 and weights.dtype == operand and not terms
        if plain and matrix.inputs and not self._exact:
            self._through_pytorch(x, weights[0].view(matrix.outputs, matrix.inputs), product.ending, out)
            return
        tiling = Tiling.of(matrix, len(out.data), operand, out.data.dtype)
        tiles = triton.cdiv(len(out.data), tiling.rows) * triton.cdiv(matrix.width, tiling.outputs)
        x = self._narrowed(x, operand, beyond=LEAST_DOT)
        self._launch(_dense, (tiles, View.of(out).heads), x, product, terms, out, self.limit, **tiling.options)

    def experts(self, x: Rows, weights: Rows, up: Matrix, down: Matrix | None, out: Unfinalized) -> None:
        """A pair is one choice of one row. Pairs are sorted by expert, so that a tile of them meets one matrix."""
        capacity, choices = out.ids.data.shape
        pairs, held = capacity * choices, len(out.held)
        if not pairs * held:
            return
        order = edges = None
        if capacity > UNSORTED_ROWS:
            order, edges = self._scratch.take("order", torch.int32, pairs + held + 1).split([pairs, held + 1])
            search = min(padded(pairs), 2 * TILE_ELEMENTS)
            self._launch(_sort_pairs, (held,), out.ids, out.held.start, order, edges, SEARCH=search)

        def through(inputs: Rows, matrix: Matrix, factors: Rows | None, outputs: Rows) -> None:
            tiling = Tiling.of(matrix, min(capacity, 2 * pairs // held), self._operand(matrix), outputs.data.dtype)
            tiles = pairs if order is None else min(pairs, pairs // tiling.rows + held)
            self._launch(
                _grouped,
                (tiles * triton.cdiv(matrix.width, tiling.outputs),),
                *(inputs, Product.of(matrix), terms_of(matrix, x.adapters), factors, outputs, self.limit),
                *(out.ids, out.held.start, held, order, edges),
                SLOTS=padded(held),
                **tiling.options,
            )

        inputs = self._narrowed(x, self._operand(up), beyond=LEAST_DOT)
        if down:
            hidden = Rows(self._scratch.take("hidden", self._operand(down), capacity, choices, up.width), x.count)
            through(inputs, up, None, hidden)
            inputs = hidden
        through(inputs, down or up, weights, out.parts)

    def _operand(self, matrix: Matrix) -> torch.dtype:
        narrow = matrix.format == "bfloat16" or fp8_block(matrix.format)
        return torch.bfloat16 if self._rounds and narrow else torch.float32

    def _narrowed(self, x: Rows, dtype: torch.dtype, beyond: int) -> Rows:
        """A copy in `dtype`, if there are more rows than `beyond`. A kernel rounds fewer as it reads them."""
        if dtype == x.data.dtype or len(x.data) <= beyond:
            return x
        copy = Rows(self._scratch.take("narrowed", dtype, *x.data.shape), x.count)
        self.take(x, copy)
        return copy

    def _through_pytorch(self, x: Rows, weights: Tensor, ending: Ending, out: Rows) -> None:
        """Dead rows are multiplied too, but only into scratch memory."""
        inputs = self._narrowed(x, weights.dtype, beyond=0).data[: len(out.data)]
        product = self._scratch.take("product", torch.float32, len(inputs), len(weights))
        self.ops.append(partial(_into_float32, inputs, weights.T, product))
        self._by_lines(_end, out, Rows(product, out.count), ending, out, cut=True)


def _into_float32(x: Tensor, weights: Tensor, out: Tensor) -> None:
    if x.is_cuda and x.dtype != out.dtype:
        torch.mm(x, weights, out_dtype=out.dtype, out=out)
    else:  # only CUDA has `out_dtype`
        torch.mm(x.float(), weights.float(), out=out)


@triton.jit
def _end(product: View, ending: Ending, out: View, LINES: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, _, column, _, mask = tile_of(out, LINES, COLUMNS)
    y = tl.load(at(product, row, 0) + column, mask)
    up = tl.load(at(product, row, 0) + ending.width + column, mask) if ending.gated else y
    tl.store(at(out, row, 0) + column, ended(y, up, ending, column), mask)


@triton.jit
def _dense(
    x: View,
    product: Product,
    terms: tl.tuple,
    out: View,
    limit: tl.tensor,
    OPERAND: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, head, count = tl.program_id(0), tl.program_id(1), tl.load(out.live)
    down, across = tl.cdiv(count, ROWS), tl.cdiv(product.ending.width, OUTPUTS)
    if tile < down * across:
        row_tile, output_tile = tl.swizzle2d(tile // across, tile % across, down, across, NEIGHBOURS)
        row, output = row_tile * ROWS + tl.arange(0, ROWS), output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
        source, target = at(x, row, head), at(out, row, head)
        multiply(source, target, row, row < count, 1.0, product, terms, head, output, limit, OPERAND, GRAIN, DEPTH)


@triton.jit
def _slots_of(ids: View, first_expert: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Each pair's expert, counted from the first that is held. A dead row's is negative."""
    row = pair // ids.width
    return tl.load(at(ids, row, 0) + pair % ids.width, row < tl.load(ids.live), -1) - first_expert


@triton.jit
def _sort_pairs(ids: View, first_expert: tl.tensor, order: tl.tensor, edges: tl.tensor, SEARCH: tl.constexpr) -> None:
    """List in `order[edges[slot]:edges[slot + 1]]` the pairs of this program's expert."""
    slot, pairs = tl.program_id(0), tl.load(ids.live) * ids.width
    listed = 0
    for start in range(0, pairs, SEARCH):
        slots = _slots_of(ids, first_expert, start + tl.arange(0, SEARCH))
        listed += tl.sum(((slots >= 0) & (slots < slot)).to(tl.int32))
    tl.store(edges + slot, listed)
    for start in range(0, pairs, SEARCH):
        pair = start + tl.arange(0, SEARCH)
        own = (_slots_of(ids, first_expert, pair) == slot).to(tl.int32)
        tl.store(order + listed + tl.cumsum(own, 0) - 1, pair, own > 0)
        listed += tl.sum(own)
    tl.store(edges + slot + 1, listed, slot + 1 == tl.num_programs(0))


@triton.jit
def _grouped(
    x: View,
    product: Product,
    terms: tl.tuple,
    factors: View,
    out: View,
    limit: tl.tensor,
    ids: View,
    first_expert: tl.tensor,
    held: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    SLOTS: tl.constexpr,
    OPERAND: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Without an `order`, each pair is a tile. x has one line for each row, or one for each pair."""
    across = tl.cdiv(product.ending.width, OUTPUTS)
    tile, line = tl.program_id(0) // across, tl.arange(0, ROWS)
    if order is None:
        slot = _slots_of(ids, first_expert, tile)
        pair, live = tile + line, line == 0
    else:
        slots = tl.arange(0, SLOTS)
        starts, stops = tl.load(edges + slots, slots < held, 0), tl.load(edges + slots + 1, slots < held, 0)
        tiles = tl.cdiv(stops - starts, ROWS)
        before = tl.cumsum(tiles, 0) <= tile
        slot = tl.sum(before.to(tl.int32))
        place = tl.load(edges + slot, slot < held, 0) + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + line
        live = place < tl.load(edges + slot + 1, slot < held, 0)
        pair = tl.load(order + place, live, 0)
    if (slot >= 0) & (slot < held):
        row, choice = pair // ids.width, pair % ids.width
        factor = 1.0 if factors is None else tl.load(at(factors, row, 0) + choice, live, 0.0)[None, :]
        output = tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS)
        source, target = at(x, row, choice), at(out, row, choice)
        multiply(source, target, row, live, factor, product, terms, slot, output, limit, OPERAND, GRAIN, DEPTH)
