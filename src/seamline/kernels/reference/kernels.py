"""Every kernel as a few lines of PyTorch, for any of its devices. `Kernels` says what each one does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad, silu, softplus

from seamline.kernels.fp8 import Fp8Rows, fp8_block, planes_of
from seamline.kernels.interface import GRID, Kernels
from seamline.kernels.operands import (
    Activation,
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
from seamline.kernels.reference import attention, rounding
from seamline.kernels.reference.rows import alive, at_least, for_each, live, picked, places_in, put, scatter

P = ParamSpec("P")
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "sigmoid": torch.sigmoid,
    "softplus": softplus,
    "relu2": lambda x: x.relu().square(),
}


def op(kernel: Callable[Concatenate["ReferenceKernels", P], None]) -> Callable[..., None]:
    """Calling the kernel only binds it; its body runs at each replay."""

    @wraps(kernel)
    def bind(self: "ReferenceKernels", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.ops.append(partial(kernel, self, *args, **kwargs))

    return bind


def held_dtype(format: str) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if "int" in format else getattr(torch, format)
    return dtype


class ReferenceKernels(Kernels):
    @op
    def take(self, x: Rows, out: Rows, *, first: Tensor | None = None, index: Tensor | None = None) -> None:
        put(out, x.data[_places(out, first, index)])

    @op
    def fill(self, out: Rows, row: Tensor | None = None) -> None:
        put(out, out.data.new_zeros(()) if row is None else self._grain(row, out))

    @op
    def add(
        self, x: Rows, into: Rows, scale: float = 1.0, *, first: Tensor | None = None, index: Tensor | None = None
    ) -> None:
        addends = (scale * live(x).to(into.data.dtype)).where(alive(x), -0.0)  # adding that changes no bit
        into.data.index_add_(0, _places(x, first, index), addends)

    @op
    def rms_norm(self, x: Rows, weight: Tensor, eps: float, out: Rows) -> None:
        put(out, live(x) * (live(x).square().mean(-1, keepdim=True) + eps).rsqrt() * weight)

    @op
    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> None:
        put(x, layer_norm(live(x), [x.width], weight, bias, eps))

    def add_norm(self, x: Rows, then: AddNorm) -> None:
        self.add(x, then.residual, then.scale)
        self.rms_norm(then.residual, then.weight, then.eps, then.out)

    @op
    def squares(self, x: Rows, out: Rows) -> None:
        put(out, live(x).square().sum(-1))

    @op
    def norm_across(self, x: Rows, squares: Rows, first_head: int, group: int, weight: Tensor, eps: float) -> None:
        heads = x.data.shape[1]
        means = live(squares).unflatten(1, (-1, group)).sum(-1) / (group * x.width)
        means = means.repeat_interleave(group, 1)[:, first_head : first_head + heads, None]
        put(x, live(x) * (means + eps).rsqrt() * weight.view(heads, x.width))

    @op
    def gate(self, x: Rows, gates: Rows, function: str) -> None:
        put(x, live(x) * FUNCTIONS[function](live(gates)))

    @op
    def lookup(self, table: Matrix, ids: Tensor, first_id: int, out: Rows) -> None:
        rows = for_each(out, ids) - first_id
        held = (rows >= 0) & (rows < table.outputs)
        found = _weights(table, 0)[rows.where(held, 0)].float() if table.outputs else live(out)
        put(out, found.where(held[:, None], 0))

    @op
    def matmul(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        if x.data.ndim == 2:
            return put(out, self._product(live(x), x, matrix, 0, out))
        for head in range(x.data.shape[1]):
            put(Rows(out.data[:, head], out.count), self._product(live(x)[:, head], x, matrix, head, out))

    @op
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float, out: Rows) -> None:
        turns = for_each(out, positions)[:, None].float() * frequencies
        put(out, scale * torch.cat([turns.cos(), turns.sin()], -1))

    @op
    def rope(self, x: Rows, angles: Rows, interleaved: bool) -> None:
        cos, sin = live(angles)[:, None].chunk(2, -1)
        a, b = (live(x)[..., 0::2], live(x)[..., 1::2]) if interleaved else live(x).chunk(2, -1)
        put(x, torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2))

    @op
    def store(self, keys: Rows, values: Rows | None, slots: Tensor, cache: Pages) -> None:
        entries = live(keys) if values is None else torch.cat([live(keys), live(values)], -1)
        scatter(cache.data.flatten(0, 1), slots, keys, entries)

    @op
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
        put(out, attention.attend(queries, cache, cache_head, context, scale, sinks))

    @op
    def select(
        self, queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection, out: Rows
    ) -> None:
        put(out, attention.select(queries, weights, cache, context, rule))

    @op
    def pool(self, cache: Pages, context: Context, bias: Tensor, out: Rows) -> None:
        put(out, attention.pool(out, cache, context, bias))

    @op
    def route(self, logits: Rows, routing: Routing, ids: Rows, weights: Rows) -> None:
        scores = live(logits).softmax(-1) if routing.score == "softmax" else live(logits).sigmoid()
        choice = (scores if routing.bias is None else scores + routing.bias).unflatten(1, (routing.groups, -1))
        tainted = choice.flatten(1).isnan().any(1, True)
        ranks = choice.topk(routing.group_best).values.sum(-1)
        left_out = ranks.argsort(descending=True, stable=True)[:, routing.top_groups :]
        choice = choice.scatter(1, left_out[..., None].expand(-1, -1, choice.shape[2]), -torch.inf)
        chosen = choice.flatten(1).argsort(descending=True, stable=True)[:, : routing.k]
        scores = scores.gather(1, chosen).where(~tainted, torch.nan)
        put(ids, chosen)
        put(weights, routing.scale * scores / (scores.sum(-1, True) + 1e-20 if routing.renormalize else 1))

    @op
    def experts(self, x: Rows, weights: Rows, up: Matrix, down: Matrix | None, out: Unfinalized) -> None:
        """On a device every row meets every expert, and keeps the outputs that it chose."""
        parts = live(out.parts).clone()
        for slot, expert in enumerate(out.held):
            chosen = live(out.ids) == expert
            if (at := at_least(chosen.any(1))) is None:
                continue
            rows, weight = x if x.adapters is None else replace(x, adapters=x.adapters[at]), live(weights)[at, :, None]
            hidden = self._product(live(x)[at], rows, up, slot, x)[:, None]
            output = self._product(hidden, rows, down, slot, out.parts, weight) if down else hidden * weight
            parts[at] = output.where(chosen[at, :, None], parts[at])
        put(out.parts, parts)

    @op
    def finalize(self, x: Unfinalized, plus: Rows | None, out: Rows) -> None:
        held = _within(live(x.ids), x.held)
        put(out, live(x.parts).where(held[..., None], 0).sum(1) + (0 if plus is None else live(plus)))

    @op
    def identity_experts(self, x: Rows, ids: Rows, weights: Rows, first_id: int, out: Rows) -> None:
        put(out, self._grain(live(x) * live(weights).where(live(ids) >= first_id, 0).sum(-1, True), out))

    @op
    def dispatch(self, ids: Rows, owners: Sequence[range], index: Tensor, edges: Tensor) -> None:
        goes = torch.stack([(_within(live(ids), owned) & alive(ids)).any(1) for owned in owners])  # [peers, rows]
        edges.copy_(pad(goes.sum(1).cumsum(0), (1, 0)))
        listed = places_in(goes, 1).repeat(len(owners))[goes.flatten().int().argsort(descending=True, stable=True)]
        out = Rows(index[: len(listed)], edges[-1])
        put(out, listed[: len(live(out))])

    @op
    def quantize(self, x: Rows, format: str, out: Rows) -> None:
        put(out, rounding.quantize(live(x), format))

    @op
    def dequantize(self, x: Rows, format: str, out: Rows) -> None:
        put(out, rounding.dequantize(live(x), format, out.width))

    @op
    def conv(self, x: Rows, weight: Tensor, bias: Tensor, order: Recurrence, state: Tensor, out: Rows) -> None:
        def advance(row: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([earlier, x.data[row, None]])
            return window[1:], silu((window * weight).sum(0) + bias)

        _scan(advance, order, state, out)

    @op
    def mamba_scan(
        self, x: Rows, b: Rows, c: Rows, dt: Rows, heads: MambaHeads, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        writes, reads = picked(live(b), heads.group), picked(live(c), heads.group)
        t = softplus(live(dt) + heads.dt_bias).clamp(*heads.dt_limits)
        decay, inputs = (t * heads.a).exp(), t[..., None] * live(x)

        def advance(row: int, memory: Tensor) -> tuple[Tensor, Tensor]:
            memory = memory * decay[row, :, None, None] + writes[row, :, :, None] * inputs[row, :, None]
            return memory, torch.einsum("hs,hsw->hw", reads[row], memory) + heads.d[:, None] * x.data[row]

        _scan(advance, order, state, out)

    @op
    def delta_scan(
        self, q: Rows, k: Rows, v: Rows, gates: DeltaGates, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        query, key = (picked(live(x), gates.group) for x in (q, k))
        query, key = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query, key))
        forget, rate = live(gates.forget) + gates.bias.view(gates.forget.data.shape[1:]), gates.rate[:, None]
        g = -rate * softplus(forget) if gates.floor is None else gates.floor * (rate * forget).sigmoid()
        decay, beta = g.exp(), live(gates.beta).sigmoid()

        def advance(row: int, memory: Tensor) -> tuple[Tensor, Tensor]:
            memory = memory * decay[row, :, :, None]
            change = beta[row, :, None] * (v.data[row] - torch.einsum("hs,hsw->hw", key[row], memory))
            memory = memory + key[row, :, :, None] * change[:, None]
            return memory, torch.einsum("hs,hsw->hw", query[row], memory) * q.width**-0.5

        _scan(advance, order, state, out)

    @op
    def softmax(self, x: Rows) -> None:
        put(x, live(x).softmax(-1))

    @op
    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        streams = live(x) if plus is None else torch.cat([live(x), live(plus).float()[:, None]], 1)
        put(out, live(weights) @ streams)

    @op
    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        n = reading.width
        logits = live(mixes) * rule.scales[(places_in(mixes.data, 1) // n).clamp(max=2)] + rule.bias
        put(reading, logits[:, :n].sigmoid() + rule.eps)
        if writing is None:
            return
        flow = torch.eye(n, device=logits.device)  # [from, to]
        if mixes.width > 2 * n:
            flow = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(-1) + rule.eps
            for half_turn in range(2 * rule.iterations - 1):
                flow = flow / (flow.sum(-1 if half_turn % 2 else -2, True) + rule.eps)
        put(writing.columns(0, n), flow.mT)
        put(writing.columns(n, n + 1), rule.output_scale * logits[:, n : 2 * n, None].sigmoid() + rule.output_eps)

    def _product(
        self, x: Tensor, rows: Rows, matrix: Matrix, slot: int, out: Rows, factor: Tensor | float = 1.0
    ) -> Tensor:
        """x [..., inputs], which stems from `rows`, through one matrix of a stack, times `factor`, in out's dtype."""
        weights = _weights(matrix, slot).float()
        scale = 1.0 if matrix.scale is None else matrix.scale
        if out.data.dtype == torch.float64:
            total = x.new_zeros(*x.shape[:-1], matrix.outputs, dtype=torch.float64)
            for first in range(0, matrix.inputs, matrix.grain):
                grain = slice(first, first + matrix.grain)
                y = _plus_terms(x[..., grain] @ weights[:, grain].T, x, rows, matrix, slot, grain)
                total = total + self._grain(y * scale * factor, out)
            return total
        y = _plus_terms(x @ weights.T, x, rows, matrix, slot, slice(None))
        y = y * scale + (0 if matrix.bias is None else matrix.bias)
        return (_activated(y, matrix.activation) if matrix.activation else y) * factor

    def _grain(self, x: Tensor, out: Rows) -> Tensor:
        if out.data.dtype != torch.float64:
            return x
        return ((x.double() / GRID).round() * GRID).where(x.abs() <= self.limit, torch.nan)


def _plus_terms(y: Tensor, x: Tensor, rows: Rows, matrix: Matrix, slot: int, inputs: slice) -> Tensor:
    """Every row meets every adapter with those `inputs`, and keeps the term of its own."""
    for number, term in enumerate(matrix.terms, 1):
        if term:
            assert rows.adapters is not None
            lora_a, lora_b = (_weights(each, slot % len(each.data)).float() for each in (term.lora_a, term.lora_b))
            own = (rows.adapters[: len(y)] == number).view(-1, *[1] * (y.ndim - 1))
            y = y + (x[..., inputs] @ lora_a[:, inputs].T @ lora_b.T).where(own, 0)
    return y


def _activated(y: Tensor, a: Activation) -> Tensor:
    def capped(x: Tensor, cap: float) -> Tensor:
        return x if cap == torch.inf else cap * (x / cap).tanh()

    gate, up = y.tensor_split(2, -1) if a.gated else (y, None)
    gate = gate if a.limit_after else gate.clamp(max=a.limit)
    if a.function in ("silu", "identity"):
        gate = capped(gate, a.cap) * ((a.slope * gate).sigmoid() if a.function == "silu" else 1)
    else:
        gate = FUNCTIONS[a.function](gate)
    gate = gate.clamp(max=a.limit) if a.limit_after else gate
    return gate if up is None else gate * (capped(up, a.up_cap).clamp(-a.limit, a.limit) + a.up_offset)


def _weights(matrix: Matrix, slot: int) -> Tensor | Fp8Rows:
    if fp8_block(matrix.format):
        return planes_of(matrix)[slot]
    shape, dtype = (matrix.outputs, matrix.inputs), held_dtype(matrix.format)
    return matrix.data[slot].view(dtype).view(shape) if all(shape) else matrix.data.new_empty(shape, dtype=dtype)


def _places(rows: Rows, first: Tensor | None, index: Tensor | None) -> Tensor:
    return for_each(rows, places_in(live(rows)) + (0 if first is None else first) if index is None else index)


def _within(ids: Tensor, held: range) -> Tensor:
    return (ids >= held.start) & (ids < held.stop)


def _scan(advance: Callable[[int, Tensor], tuple[Tensor, Tensor]], order: Recurrence, state: Tensor, out: Rows) -> None:
    """`advance` takes a row and its sequence's state, and gives the next state and the row's output."""
    slots, counts, outputs = for_each(out, order.states)[:, None], alive(out).flatten(), torch.empty_like(live(out))
    for row in range(len(outputs)):
        before = state[slots[row]]
        after, outputs[row] = advance(row, before[0].where(order.positions[row] > 0, 0))
        state[slots[row]] = after.where(counts[row], before)
    put(out, outputs)
