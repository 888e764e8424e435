"""The kernel interface.

Calling a kernel computes nothing: it binds its arguments and appends an op to a list, which is then replayed at
every step. So buffers are static, and whatever differs between steps (row counts, offsets, positions, pages) is an
int32 in memory that the op reads when it runs. Zero rows, zero heads and zero columns are ordinary.

Activations are float32. A sum that ranks will add is float32 too, or float64 in exact mode: each grain is then
computed in float32, rounded to a multiple of GRID, and added exactly, so that order cannot matter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from seamline.kernels.operands import (
    AddNorm,
    Connections,
    Context,
    DeltaGates,
    MambaHeads,
    Matrix,
    Pages,
    Recurrence,
    Routing,
    Rows,
    Selection,
    Unfinalized,
)
from seamline.kernels.program import Op

if TYPE_CHECKING:
    from torch import Tensor

GRID = 2.0**-28
EXACT_RANGE = GRID * 2.0**53  # float64 adds multiples of GRID exactly up to here


class Kernels(ABC):
    """Appends ops to `ops`. Under `limit`, a grain beyond that size, or a NaN, turns its sum into NaN."""

    def __init__(self, ops: list[Op], limit: float) -> None:
        self.ops = ops
        self.limit = limit

    @abstractmethod
    def take(self, x: Rows, out: Rows, *, first: Tensor | None = None, index: Tensor | None = None) -> None:
        """For out's live rows, `out[i] = x[i]`, `x[first + i]` or `x[index[i]]`. Any one dtype, with heads or not."""

    @abstractmethod
    def fill(self, out: Rows, row: Tensor | None = None) -> None:
        """`out[i] = row`, or zero. Into float64, the float32 `row` is one grain."""

    @abstractmethod
    def add(
        self, x: Rows, into: Rows, scale: float = 1.0, *, first: Tensor | None = None, index: Tensor | None = None
    ) -> None:
        """For x's live rows in order, add `scale * x[i]` to `into[i]`, `into[first + i]` or `into[index[i]]`.

        An index may repeat. Float64 added into float32 is rounded to float32 first.
        """

    @abstractmethod
    def rms_norm(self, x: Rows, weight: Tensor, eps: float, out: Rows) -> None:
        """Over the last axis. `weight` is float32 [width], and `out` may be `x`."""

    @abstractmethod
    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> None:
        """In place."""

    @abstractmethod
    def add_norm(self, x: Rows, then: AddNorm) -> None:
        """`add` then `rms_norm`, with the same bits."""

    @abstractmethod
    def squares(self, x: Rows, out: Rows) -> None:
        """`out[i, h] = sum(x[i, h] ** 2)`: each head's part in a norm that crosses ranks."""

    @abstractmethod
    def norm_across(self, x: Rows, squares: Rows, first_head: int, group: int, weight: Tensor, eps: float) -> None:
        """RMS-norm x [rows, heads, width] in place, over groups of `group` heads of which it may hold only some.

        `squares` [rows, all heads] has every head's, and a group's are added in order. `weight` is [heads * width].
        """

    @abstractmethod
    def gate(self, x: Rows, gates: Rows, function: str) -> None:
        """`x *= function(gates)`. The gates have x's shape, or width 1."""

    @abstractmethod
    def lookup(self, table: Matrix, ids: Tensor, first_id: int, out: Rows) -> None:
        """`out[i]` is row `ids[i] - first_id` of the table's weights, or zero where it has no such row."""

    @abstractmethod
    def matmul(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        """With heads, head h meets matrix h of the stack. A float64 `out` takes no bias and no activation."""

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float, out: Rows) -> None:
        """`out[i] = scale * [cos | sin](positions[i] * frequencies)`, the product being rounded to float32."""

    @abstractmethod
    def rope(self, x: Rows, angles: Rows, interleaved: bool) -> None:
        """Rotate x [rows, heads, width] in place. Pairs are adjacent if interleaved, or else half a width apart."""

    @abstractmethod
    def store(self, keys: Rows, values: Rows | None, slots: Tensor, cache: Pages) -> None:
        """Write [rows, heads, width] to the cache, rounded to its dtype."""

    @abstractmethod
    def attend(
        self,
        queries: Rows,
        cache: Pages,
        cache_head: Sequence[int],
        context: Context,
        scale: float,
        out: Rows,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention of [rows, heads, key width]. Query head h reads `cache_head[h]`, which never decreases.

        A head's sink is one more score in its softmax, with no value. A row whose `selected` list is empty gets NaN.
        """

    @abstractmethod
    def select(
        self, queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection, out: Rows
    ) -> None:
        """Write a `Context.selected`, from a cache with one head.

        With `weights` [rows, heads] there is one list. A finished block scores `sum(weights * relu(queries @ key))`
        by its last key, and the unfinished one is added free. Without, each head has a list, and any block that
        has begun scores its largest `query @ key`.

        Where there is a choice to make and a score is not finite, the list is empty, so that the request fails.
        """

    @abstractmethod
    def pool(self, cache: Pages, context: Context, bias: Tensor, out: Rows) -> None:
        """For a row that ends a block of `len(bias)` tokens, the block's keys weighted by `softmax(values + bias)`.

        The softmax is over the tokens, for each column apart. Other rows get zeros.
        """

    @abstractmethod
    def route(self, logits: Rows, routing: Routing, ids: Rows, weights: Rows) -> None:
        """Write each row's `k` experts, best first, and their weights. Any NaN gives NaN weights, but valid ids."""

    @abstractmethod
    def experts(self, x: Rows, weights: Rows, up: Matrix, down: Matrix | None, out: Unfinalized) -> None:
        """`out.parts[i, j] = weights[i, j] * down(up(x[i]))` of expert `out.ids[i, j]`, where the stacks hold it.

        Without `down` the parts are float32.
        """

    @abstractmethod
    def finalize(self, x: Unfinalized, plus: Rows | None, out: Rows) -> None:
        """`out[i]` = `plus[i]` or zero, plus row i's held parts in order. `out` may be `plus`."""

    @abstractmethod
    def identity_experts(self, x: Rows, ids: Rows, weights: Rows, first_id: int, out: Rows) -> None:
        """`out[i] = x[i]` times the summed weights of its choices from `first_id` up. It is one grain."""

    @abstractmethod
    def dispatch(self, ids: Rows, owners: Sequence[range], index: Tensor, edges: Tensor) -> None:
        """List in `index[edges[p]:edges[p + 1]]`, in order, the rows that chose an expert in `owners[p]`."""

    @abstractmethod
    def quantize(self, x: Rows, format: str, out: Rows) -> None:
        """Round to fp8 (E4M3) or fp4 (E2M1), as `rounded_bytes(width, format)` bytes a row.

        A block's scale is the least power of two, from 2**-126 up, that brings it within the format's range.
        Ties go to even. A block with a NaN or an infinity comes back as NaN.
        """

    @abstractmethod
    def dequantize(self, x: Rows, format: str, out: Rows) -> None: ...

    @abstractmethod
    def conv(self, x: Rows, weight: Tensor, bias: Tensor, order: Recurrence, state: Tensor, out: Rows) -> None:
        """Causal depthwise convolution, then SiLU. `weight` is [taps, width]; `state` [slots, taps - 1, width]."""

    @abstractmethod
    def mamba_scan(
        self, x: Rows, b: Rows, c: Rows, dt: Rows, heads: MambaHeads, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        """Mamba-2, one row after another. With `t = clamp(softplus(dt + dt_bias))`, for each head:

        `state = exp(t * a) * state + outer(b, t * x)`, and `out = c @ state + d * x`.
        x and out are [rows, heads, width], b and c [rows, groups, size], and state [slots, heads, size, width].
        """

    @abstractmethod
    def delta_scan(
        self, q: Rows, k: Rows, v: Rows, gates: DeltaGates, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        """The gated delta rule, one row after another. With q and k of length 1, for each head:

        `state *= exp(g)`, `state += outer(k, sigmoid(beta) * (v - k @ state))`, and `out = q @ state / sqrt(size)`.
        v and out are [rows, heads, width], q and k [rows, groups, size], and state [slots, heads, size, width].
        """

    @abstractmethod
    def softmax(self, x: Rows) -> None:
        """In place, over a few columns."""

    @abstractmethod
    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        """`out[i] = weights[i] @ x[i]` over x's heads, with the sum `plus` as one more. `out` may be `x`."""

    @abstractmethod
    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        """The `blend` weights of hyper-connections over n streams: `reading` [rows, n] and `writing` [rows, n, n + 1].

        `mixes` has n logits for reading, then any n for the output, then any n * n from stream to stream. Without
        the last, each stream stays itself.
        """


def grain_limit(grains: int) -> float:
    """The largest grain of which so many still add exactly."""
    return EXACT_RANGE / (1 << (grains - 1).bit_length())
