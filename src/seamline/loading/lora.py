"""A loader whose matrices carry the low-rank terms of some adapters. Blocks cannot tell it from any other."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seamline.checkpoint.adapter import Adapter
from seamline.checkpoint.tensors import Piece
from seamline.kernels.backend import Backend
from seamline.kernels.operands import Activation, LoraWeights, Matrix, Pages
from seamline.loading.loader import Linear, Loader, Role
from seamline.planning.shards import grain_of


class LoraLoader(Loader):
    def __init__(self, base: Loader, adapters: Sequence[Adapter], backend: Backend, dtype: str) -> None:
        super().__init__(base.rows, base.context, base.keeps_rings)
        self._base, self._adapters, self._backend, self._dtype = base, adapters, backend, dtype

    def matrix(self, linear: Linear) -> Matrix:
        return self._adapted(self._base.matrix(linear), linear)

    def side_by_side(self, *linears: Linear) -> tuple[Tensor, list[Matrix]]:
        """The stacks will be fetched from other ranks, but terms are small, so every rank holds all members'."""
        data, matrices = self._base.side_by_side(*linears)
        whole = (replace(linear, members=range(linear.choice[1])) if linear.choice else linear for linear in linears)
        return data, list(map(self._adapted, matrices, whole))

    def vector(self, *pieces: Piece, then: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return self._base.vector(*pieces, then=then)

    def constant(self, values: Sequence[float], dtype: str = "float32") -> Tensor:
        return self._base.constant(values, dtype)

    def pages(self, heads: int, key_width: int, value_width: int, in_keys: bool, ring: int | None = None) -> Pages:
        return self._base.pages(heads, key_width, value_width, in_keys, ring)

    def state(self, *shape: int) -> Tensor:
        return self._base.state(*shape)

    def _adapted(self, matrix: Matrix, linear: Linear) -> Matrix:
        terms = tuple(self._term(adapter, linear) for adapter in self._adapters)
        return replace(matrix, terms=terms) if any(terms) else matrix

    def _term(self, adapter: Adapter, linear: Linear) -> LoraWeights | None:
        stack, outputs, inputs = linear.shape
        places = [adapter.places(linear.pieces(member)) for member in linear.members]
        rank = max((each.stop for of_member in places for each in of_member.values()), default=0)
        if not rank:
            return None
        lora_a, lora_b = torch.zeros(stack, rank, inputs), torch.zeros(stack, outputs, rank)
        for slot, member in enumerate(linear.members):
            first = 0
            for piece in linear.pieces(member):
                rows = slice(first, first := first + piece.extent[linear.transposed])
                if factors := adapter.read(piece):
                    both, own = (factors.lora_a, factors.lora_b), places[slot][factors.pair]
                    lora_a[slot, own], lora_b[slot, rows, own] = (both[1].T, both[0].T) if linear.transposed else both
        format = "float32" if linear.role is Role.DECISIVE else self._dtype
        return LoraWeights(self._pack(lora_a, format, None), self._pack(lora_b, format, linear.activation))

    def _pack(self, weights: Tensor, format: str, activation: Activation | None) -> Matrix:
        stack, outputs, inputs = weights.shape
        grain, gated = grain_of(inputs), bool(activation and activation.gated)
        data = self._backend.pack(weights, (stack, outputs, inputs), format, grain, gated)
        return Matrix(data, outputs, inputs, format, grain, activation=activation)
