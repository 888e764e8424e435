"""The small sums over a row's residual streams. PyTorch's would depend on the batch."""

import triton
import triton.language as tl

from seamline.kernels.operands import Connections, Rows
from seamline.kernels.triton.launch import TILE_ELEMENTS, Launcher, RowsArgument, padded
from seamline.kernels.triton.tiles import INF, at, overwrite, softmax_of, tile_of, tree_sum


class StreamKernels(Launcher):
    def softmax(self, x: Rows) -> None:
        self._launch_by_lines(_softmax, x, x)

    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        heads = padded(out.data.shape[1])
        columns = min(padded(out.width), max(1, TILE_ELEMENTS // heads))
        grid = len(out.data), triton.cdiv(out.width, columns)
        self._launch(_blend, grid, x, plus, weights, out, HEADS=heads, COLUMNS=columns)

    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        self._launch(
            _connect,
            (len(mixes.data),),
            *(mixes, rule.scales, rule.bias, float(rule.eps), float(rule.output_scale), float(rule.output_eps)),
            *(rule.iterations, reading, writing),
            FLOWS=mixes.width > 2 * reading.width,
            STREAMS=padded(reading.width),
            num_warps=1,
        )


@triton.jit
def _softmax(x: RowsArgument, LINES: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, head, column, _, mask = tile_of(x, LINES, COLUMNS)
    place = at(x, row, head) + column
    overwrite(place, softmax_of(tl.load(place, mask, -INF)), mask)


@triton.jit
def _blend(
    x: RowsArgument,
    plus: RowsArgument,
    weights: RowsArgument,
    out: RowsArgument,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(out.live):
        head, column = tl.arange(0, HEADS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        held, inside = head < out.heads, column < out.width
        total = tl.zeros((HEADS, COLUMNS), tl.float32)
        for stream in range(x.heads):
            total += tl.load(at(weights, row, head) + stream, held) * tl.load(at(x, row, stream) + column, inside)
        if plus is not None:
            addend = tl.load(at(plus, row, 0) + column, inside).to(tl.float32)
            total += tl.load(at(weights, row, head) + x.heads, held) * addend
        overwrite(at(out, row, head) + column, total, held & inside)


@triton.jit
def _logits(mixes: tl.tensor, scale: tl.tensor, bias: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(mixes + column, mask, 0.0) * tl.load(scale) + tl.load(bias + column, mask, 0.0)


@triton.jit
def _connect(
    mixes: RowsArgument,
    scales: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    output_scale: tl.tensor,
    output_eps: tl.tensor,
    iterations: tl.tensor,
    reading: RowsArgument,
    writing: RowsArgument,
    FLOWS: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    row, n = tl.program_id(0), reading.width
    if row < tl.load(mixes.live):
        own, source, target = at(mixes, row, 0), tl.arange(0, STREAMS)[:, None], tl.arange(0, STREAMS)[None, :]
        read = tl.sigmoid(_logits(own, scales, bias, target, target < n)) + eps
        tl.store(at(reading, row, 0) + target, read, target < n)
        if writing is not None:
            mask = (source < n) & (target < n)
            flow = (source == target).to(tl.float32)
            if FLOWS:
                flow = _logits(own, scales + 2, bias, (2 + source) * n + target, mask)
                flow = tl.where(mask, softmax_of(tl.where(mask, flow, -INF)) + eps, 0.0)
                for half_iteration in range(2 * iterations - 1):
                    if half_iteration % 2 == 0:
                        flow = tl.where(mask, flow / (tl.trans(tree_sum(tl.trans(flow))) + eps), 0.0)
                    else:
                        flow = tl.where(mask, flow / (tree_sum(flow) + eps), 0.0)
            tl.store(at(writing, row, target) + source, flow, mask)
            written = output_scale * tl.sigmoid(_logits(own, scales + 1, bias, n + target, target < n)) + output_eps
            tl.store(at(writing, row, target) + n, written, target < n)
