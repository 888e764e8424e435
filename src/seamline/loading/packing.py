"""The loader that reads a rank's ranges from the checkpoint, and packs them for a backend."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.fp8_scheme import Tile
from seamline.checkpoint.tensors import Piece, Tensors
from seamline.errors import CheckpointError
from seamline.kernels.backend import Backend
from seamline.kernels.fp8 import Fp8Rows, fp8_block
from seamline.kernels.operands import Matrix, Pages
from seamline.loading.loader import Linear, Loader
from seamline.loading.precision import Precision

ELEMENTS_PER_READ = 1 << 22  # so that a vocabulary is never in memory both unpacked and packed


class PackingLoader(Loader):
    def __init__(
        self,
        tensors: Tensors | DummyTensors,
        backend: Backend,
        precision: Precision,
        pages: int,
        states: int,
        rows: int,
        context: int,
        keeps_rings: bool = True,
    ) -> None:
        super().__init__(rows, context, keeps_rings)
        self._tensors, self._backend, self._precision = tensors, backend, precision
        self._pages, self._slots = pages, states
        self._packed: dict[tuple[Piece, ...], Tensor] = {}  # tied weights are packed once
        self.states: list[Tensor] = []  # all that a request carries beside its pages; the first axis is its slot

    def matrix(self, linear: Linear) -> Matrix:
        if linear.source not in self._packed:
            self._packed[linear.source] = self._pack(linear)
        return self._describe(linear, self._packed[linear.source])

    def side_by_side(self, *linears: Linear) -> tuple[Tensor, list[Matrix]]:
        sources = tuple(piece for linear in linears for piece in linear.source)
        if sources not in self._packed:
            stacks = [self._pack(linear) for linear in linears]
            self._packed[sources] = torch.cat(stacks, 1)
            columns = self._packed[sources].split([stack.shape[1] for stack in stacks], 1)
            self._packed.update(zip((linear.source for linear in linears), columns, strict=True))
        return self._packed[sources], [self.matrix(linear) for linear in linears]

    def vector(self, *pieces: Piece, then: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        values = torch.cat([self._tensors.read(piece).float() for piece in pieces])
        return (then(values).contiguous() if then else values).to(self._backend.device)

    def constant(self, values: Sequence[float], dtype: str = "float32") -> Tensor:
        return torch.tensor(values, dtype=getattr(torch, dtype), device=self._backend.device)

    def pages(self, heads: int, key_width: int, value_width: int, in_keys: bool, ring: int | None = None) -> Pages:
        count = self._slots * ring if ring else self._pages
        pages = self._backend.pages(count, heads, key_width, value_width, in_keys, self._precision.cache)
        if ring:
            self.states.append(pages.data.unflatten(0, (self._slots, ring)))
        return pages

    def state(self, *shape: int) -> Tensor:
        self.states.append(torch.empty(self._slots, *shape, device=self._backend.device))
        return self.states[-1]

    def _format(self, linear: Linear) -> str:
        if isinstance(self._tensors, DummyTensors):
            return self._precision.expected_format(linear)
        return self._precision.format_from(self._tensors, linear)

    def _tiles(self, linear: Linear, member: int) -> list[Tile | None]:
        """Random weights are as the config leads one to expect."""
        if isinstance(self._tensors, DummyTensors):
            return self._precision.expected_tiles(linear)
        return [self._tensors.tile(piece.name) for piece in linear.pieces(member)]

    def _pack(self, linear: Linear) -> Tensor:
        format, gated = self._format(linear), bool(linear.activation and linear.activation.gated)
        return self._backend.pack(
            self._rows(linear, fp8_block(format)), linear.shape, format, linear.input_grain, gated
        )

    def _rows(self, linear: Linear, block: int | None) -> Iterator[Tensor | Fp8Rows]:
        tiles = self._tiles(linear, 0)
        for member in linear.members:
            if self._tiles(linear, member) != tiles:
                raise CheckpointError(
                    f"{linear.pieces(member)[0].name} is not quantised as {linear.pieces(0)[0].name} is. "
                    "Use a checkpoint that treats all experts of a layer alike."
                )
            for piece in linear.pieces(member):
                axis = len(piece.shape) - (1 if linear.transposed else 2)
                rows = piece.ranges[axis]
                at_once = max(1, ELEMENTS_PER_READ * len(rows) // max(1, piece.size))
                for start in range(0, len(rows), at_once):
                    part = piece.along(axis, rows[start : start + at_once])
                    if block and any(tiles):
                        yield self._tensors.read_fp8(part, block, linear.transposed)
                    else:
                        values = self._tensors.read(part).reshape(part.extent[-2:])
                        values = values.T if linear.transposed else values
                        yield Fp8Rows.rounded(values, block) if block else values

    def _describe(self, linear: Linear, data: Tensor) -> Matrix:
        _, outputs, inputs = linear.shape
        scale = self._per_output(linear, linear.scales)
        bias = self.vector(*linear.biases) if linear.biases else None
        if bias is not None and (factors := self._per_output(linear, linear.bias_scales)) is not None:
            bias *= factors
        return Matrix(data, outputs, inputs, self._format(linear), linear.input_grain, scale, bias, linear.activation)

    def _per_output(self, linear: Linear, factors: Sequence[float]) -> Tensor | None:
        if all(factor == 1 for factor in factors):
            return None
        pieces = zip(factors, linear.pieces(0), strict=True)
        return self.constant([factor for factor, piece in pieces for _ in range(piece.extent[-2])])
