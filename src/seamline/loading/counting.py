"""A loader that reads nothing: it notes which tensors a rank would read, what it would hold, and what a row meets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from seamline.checkpoint.section import MOST_SIZE
from seamline.checkpoint.tensors import Piece
from seamline.kernels.fp8 import fp8_block
from seamline.kernels.operands import PAGE_TOKENS
from seamline.loading.loader import Linear, Loader
from seamline.loading.precision import Precision

# The integer and 4-bit formats with their scales. Plain "fp8" is a scheme that is only costed, never loaded.
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp8": 8, "int8": 8.5, "fp4": 4.5, "int4": 4.5}


@dataclass(frozen=True)
class Stack:
    """One rank's matrices of one projection. Those of different layers compare equal."""

    members: int
    outputs: int
    inputs: int
    format: str
    grain: int
    gated: bool
    choice: tuple[int, int] | None  # a row meets k of the n members that all ranks hold; without it, all of these
    source: tuple[Piece, ...] = field(compare=False)  # equal where weights are tied

    @property
    def bytes(self) -> int:
        if block := fp8_block(self.format):
            return self.members * self.outputs * (self.inputs + 4 * -(-self.inputs // block))
        return int(self.members * self.outputs * self.inputs * BITS[self.format] / 8)


@dataclass(frozen=True)
class Cache:
    key_width: int
    value_width: int
    format: str
    bytes_per_token: int


@dataclass(frozen=True)
class Ring:
    """A cache that keeps only each request's last tokens."""

    tokens: int
    bytes_per_token: int


@dataclass(frozen=True)
class Reading:
    """Each row's query heads read at most `reach` tokens of a cache."""

    cache: Cache
    heads: int
    reach: int | None


class CountingLoader(Loader):
    """Its results stand for no tensors. Blocks only pass them on while they load, and a surveyed shard is never run."""

    def __init__(
        self,
        precision: Precision,
        names: bool = False,
        rows: int = 512,
        context: int = MOST_SIZE,
        keeps_rings: bool = True,
    ) -> None:
        super().__init__(rows, context, keeps_rings)
        self._precision, self._names = precision, names
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.stacks: list[Stack] = []
        self.readings: list[Reading] = []
        self.vector_bytes = 0
        self.cache_bytes_per_token = 0
        self.rings: list[Ring] = []
        self.recurrence_bytes = 0

    @property
    def weight_bytes(self) -> int:
        """Tied weights are held once."""
        return self.vector_bytes + sum({stack.source: stack.bytes for stack in self.stacks}.values())

    @property
    def state_bytes_per_request(self) -> int:
        return self.recurrence_bytes + sum(ring.tokens * ring.bytes_per_token for ring in self.rings)

    def matrix(self, linear: Linear) -> Any:
        grain, gated = linear.input_grain, bool(linear.activation and linear.activation.gated)
        format = self._precision.expected_format(linear)
        self.stacks.append(Stack(*linear.shape, format, grain, gated, linear.choice, linear.source))
        if self._names:
            self.shapes |= {piece.name: piece.shape for member in linear.members for piece in linear.pieces(member)}
        return self.vector(*linear.biases)

    def side_by_side(self, *linears: Linear) -> Any:
        return None, [self.matrix(linear) for linear in linears]

    def vector(self, *pieces: Piece, then: Callable[[Any], Any] | None = None) -> Any:
        self.vector_bytes += 4 * sum(piece.size for piece in pieces)
        self.shapes |= {piece.name: piece.shape for piece in pieces}

    def constant(self, values: Sequence[float], dtype: str = "float32") -> Any:
        return None

    def pages(self, heads: int, key_width: int, value_width: int, in_keys: bool, ring: int | None = None) -> Any:
        width = key_width if in_keys else key_width + value_width
        format = self._precision.cache
        cache = Cache(key_width, value_width, format, int(heads * width * BITS[format] / 8))
        if ring:
            self.rings.append(Ring(ring * PAGE_TOKENS, cache.bytes_per_token))
        else:
            self.cache_bytes_per_token += cache.bytes_per_token
        return cache

    def attends(self, cache: Any, heads: int, reach: int | None = None) -> None:
        self.readings.append(Reading(cache, heads, reach))

    def state(self, *shape: int) -> Any:
        self.recurrence_bytes += 4 * prod(shape)
