"""The kernel interface on the native module, which checks each call's arguments and binds them into an op."""

from collections.abc import Sequence

from torch import Tensor

from seamline import _native
from seamline.kernels.interface import Kernels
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


class CpuKernels(Kernels):
    def __init__(self, ops: list[Op], limit: float, backend: _native.Backend) -> None:
        super().__init__(ops, limit)
        self._backend = backend

    def _bind(self, kernel: str, *arguments: object) -> None:
        self.ops.append(_native.kernel(self._backend, self.limit, kernel, *arguments))

    def take(self, x: Rows, out: Rows, *, first: Tensor | None = None, index: Tensor | None = None) -> None:
        self._bind("take", x, out, first, index)

    def fill(self, out: Rows, row: Tensor | None = None) -> None:
        self._bind("fill", out, row)

    def add(
        self, x: Rows, into: Rows, scale: float = 1.0, *, first: Tensor | None = None, index: Tensor | None = None
    ) -> None:
        self._bind("add", x, into, scale, first, index)

    def rms_norm(self, x: Rows, weight: Tensor, eps: float, out: Rows) -> None:
        self._bind("rms_norm", x, weight, eps, out)

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> None:
        self._bind("layer_norm", x, weight, bias, eps)

    def add_norm(self, x: Rows, then: AddNorm) -> None:
        self._bind("add_norm", x, then)

    def squares(self, x: Rows, out: Rows) -> None:
        self._bind("squares", x, out)

    def norm_across(self, x: Rows, squares: Rows, first_head: int, group: int, weight: Tensor, eps: float) -> None:
        self._bind("norm_across", x, squares, first_head, group, weight, eps)

    def gate(self, x: Rows, gates: Rows, function: str) -> None:
        self._bind("gate", x, gates, function)

    def lookup(self, table: Matrix, ids: Tensor, first_id: int, out: Rows) -> None:
        self._bind("lookup", table, ids, first_id, out)

    def matmul(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        self._bind("matmul", x, matrix, out)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float, out: Rows) -> None:
        self._bind("angles", positions, frequencies, scale, out)

    def rope(self, x: Rows, angles: Rows, interleaved: bool) -> None:
        self._bind("rope", x, angles, interleaved)

    def store(self, keys: Rows, values: Rows | None, slots: Tensor, cache: Pages) -> None:
        self._bind("store", keys, values, slots, cache)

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
        self._bind("attend", queries, cache, cache_head, context, scale, out, sinks)

    def select(
        self, queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection, out: Rows
    ) -> None:
        self._bind("select", queries, weights, cache, context, rule, out)

    def pool(self, cache: Pages, context: Context, bias: Tensor, out: Rows) -> None:
        self._bind("pool", cache, context, bias, out)

    def route(self, logits: Rows, routing: Routing, ids: Rows, weights: Rows) -> None:
        self._bind("route", logits, routing, ids, weights)

    def experts(self, x: Rows, weights: Rows, up: Matrix, down: Matrix | None, out: Unfinalized) -> None:
        self._bind("experts", x, weights, up, down, out)

    def finalize(self, x: Unfinalized, plus: Rows | None, out: Rows) -> None:
        self._bind("finalize", x, plus, out)

    def identity_experts(self, x: Rows, ids: Rows, weights: Rows, first_id: int, out: Rows) -> None:
        self._bind("identity_experts", x, ids, weights, first_id, out)

    def dispatch(self, ids: Rows, owners: Sequence[range], index: Tensor, edges: Tensor) -> None:
        self._bind("dispatch", ids, owners, index, edges)

    def quantize(self, x: Rows, format: str, out: Rows) -> None:
        self._bind("quantize", x, format, out)

    def dequantize(self, x: Rows, format: str, out: Rows) -> None:
        self._bind("dequantize", x, format, out)

    def conv(self, x: Rows, weight: Tensor, bias: Tensor, order: Recurrence, state: Tensor, out: Rows) -> None:
        self._bind("conv", x, weight, bias, order, state, out)

    def mamba_scan(
        self, x: Rows, b: Rows, c: Rows, dt: Rows, heads: MambaHeads, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        self._bind("mamba_scan", x, b, c, dt, heads, order, state, out)

    def delta_scan(
        self, q: Rows, k: Rows, v: Rows, gates: DeltaGates, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        self._bind("delta_scan", q, k, v, gates, order, state, out)

    def softmax(self, x: Rows) -> None:
        self._bind("softmax", x)

    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        self._bind("blend", x, plus, weights, out)

    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        self._bind("connect", mixes, rule, reading, writing)
