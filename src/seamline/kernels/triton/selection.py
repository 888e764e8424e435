"""Sparse attention's choice of keys.

A program scores all of a row's blocks into scratch memory, finds the score of the last winner bit by bit, and lists
the winners in one more pass. So nothing is sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seamline.kernels.operands import Context, Pages, Rows, Selection
from seamline.kernels.triton.attention import Paged, entries_of, reach_of
from seamline.kernels.triton.launch import LEAST_DOT, PROCESSORS, Launcher, View, language_type, padded
from seamline.kernels.triton.tiles import INF, at, at_least, softmax_of, sums

BLOCKS = tl.constexpr(64)  # scored at once
SEARCH = tl.constexpr(1024)
SIGN = tl.constexpr(1 << 31)


class SelectionKernels(Launcher):
    def select(
        self, queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection, out: Rows
    ) -> None:
        capacity, lists, _ = out.data.shape
        programs = min(capacity * lists, PROCESSORS)
        most_blocks = triton.cdiv(reach_of(context), rule.block)
        self._launch(
            _select,
            (programs,),
            *(queries, weights, Paged.of(cache, context), rule.units, rule.block, rule.local),
            *(self._scratch.take("scores", torch.int32, programs, most_blocks), most_blocks, out),
            OPERAND=language_type(cache.data.dtype if self._rounds else torch.float32),
            HEADS=padded(queries.data.shape[1] if weights else 1, LEAST_DOT),
            WIDTH=padded(cache.key_width, LEAST_DOT),
            num_stages=2,
        )

    def pool(self, cache: Pages, context: Context, bias: Tensor, out: Rows) -> None:
        arguments = Paged.of(cache, context), bias, *bias.stride(), len(bias), out
        self._launch(_pool, (len(out.data),), *arguments, TOKENS=padded(len(bias)), COLUMNS=padded(out.width))


@triton.jit
def _ranked(score: tl.tensor) -> tl.tensor:
    """An int32 that is ordered as the float is. The two zeros are equal."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ (SIGN - 1), bits)


@triton.jit
def _count_from(ranks: tl.tensor, blocks: tl.tensor, least: tl.tensor) -> tl.tensor:
    counts = tl.zeros((SEARCH,), tl.int32)
    for start in range(0, blocks, SEARCH):
        block = start + tl.arange(0, SEARCH)
        counts += ((block < blocks) & (tl.load(ranks + block, block < blocks, 0) >= least)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _list_winners(
    ranks: tl.tensor, blocks: tl.tensor, units: tl.tensor, size: tl.tensor, tokens: tl.tensor, out: tl.tensor
) -> tl.tensor:
    """List the tokens of the best blocks and of any that has no score, and return how many."""
    bar = tl.full((), -SIGN, tl.int64)  # rises to the highest rank that `units` blocks reach
    if blocks > units:
        stride = -bar
        while stride > 0:
            bar = tl.where(_count_from(ranks, blocks, bar + stride) >= units, bar + stride, bar)
            stride //= 2
    ties = units - _count_from(ranks, blocks, bar + 1)
    listed = 0
    for start in range(0, tl.cdiv(tokens, size), SEARCH):
        block = start + tl.arange(0, SEARCH)
        rank = tl.load(ranks + block, block < blocks, 0)
        tied = ((block < blocks) & (rank == bar)).to(tl.int32)
        wins = (block >= blocks) | (rank > bar) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
        lengths = tl.where(wins, tl.minimum(tl.maximum(tokens - block * size, 0), size), 0)
        place = listed + tl.cumsum(lengths, 0) - lengths
        for member in range(size):
            tl.store(out + place + member, block * size + member, member < lengths)
        ties -= tl.sum(tied)
        listed += tl.sum(lengths)
    return listed


@triton.jit
def _select(
    queries: View,
    weights: View,
    paged: Paged,
    units: tl.tensor,
    size: tl.tensor,
    local: tl.tensor,
    scratch: tl.tensor,
    most_blocks: tl.tensor,
    out: View,
    OPERAND: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    ranks = scratch + tl.program_id(0).to(tl.int64) * most_blocks
    line, column = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = column < queries.width
    for job in range(tl.program_id(0), tl.load(out.live) * out.heads, tl.num_programs(0)):
        row, own = job // out.heads, job % out.heads
        tokens, first_page = tl.load(paged.positions + row) + 1, tl.load(paged.first_page + row)
        held = line < (1 if weights is None else queries.heads)
        query = tl.trans(tl.load(at(queries, row, own + line) + column, held & inside, 0.0).to(OPERAND))
        blocks = tl.cdiv(tokens, size) if weights is None else tokens // size
        unsound = tl.zeros((BLOCKS, 1), tl.int32)  # counts the scores that are not finite
        for start in range(0, blocks, BLOCKS):
            block = start + tl.arange(0, BLOCKS)[:, None]
            score = tl.full((BLOCKS, 1), -INF, tl.float32)
            for member in range(0 if weights is None else size - 1, size):
                token = block * size + member
                entry = entries_of(paged, first_page, 0, token, token < tokens)
                keys = tl.load(entry + column, (token < tokens) & inside, 0.0).to(OPERAND)
                products = tl.dot(keys, query, input_precision="ieee")
                if weights is None:  # all lines but the first are zero
                    latest = sums(products)
                else:
                    latest = sums(at_least(products, 0.0) * tl.trans(tl.load(at(weights, row, 0) + line, held, 0.0)))
                unsound += tl.where(tl.abs(latest) < INF, 0, (token < tokens).to(tl.int32))
                score = tl.where(token < tokens, tl.maximum(score, latest), score)
            tl.store(ranks + block, _ranked(tl.where(block >= blocks - local, INF, score)), block < blocks)
        tl.debug_barrier()  # the ranks are read by other threads than wrote them
        listed = 0
        if (blocks <= units) | (tl.sum(unsound) == 0):
            listed = _list_winners(ranks, blocks, units, size, tokens, at(out, row, own))
        for start in range(listed, out.width, SEARCH):
            place = start + tl.arange(0, SEARCH)
            tl.store(at(out, row, own) + place, -1, place < out.width)
        tl.debug_barrier()


@triton.jit
def _pool(
    paged: Paged,
    bias: tl.tensor,
    token_stride: tl.tensor,
    column_stride: tl.tensor,
    size: tl.tensor,
    out: View,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(out.live):
        member, column = tl.arange(0, TOKENS)[None, :], tl.arange(0, COLUMNS)[:, None]
        tokens = tl.load(paged.positions + row) + 1
        stored = (member < size) & (tokens % size == 0)
        mask = stored & (column < out.width)
        entry = entries_of(paged, tl.load(paged.first_page + row), 0, tokens - size + member, stored) + column
        gates = tl.load(entry + out.width, mask, 0.0).to(tl.float32)
        gates += tl.load(bias + member * token_stride + column * column_stride, mask, 0.0)
        pooled = sums(softmax_of(tl.where(member < size, gates, -INF)) * tl.load(entry, mask, 0.0).to(tl.float32))
        tl.store(at(out, row, 0) + column, pooled, column < out.width)
