"""How a block asks for its weights and caches. One `load` method thus serves both loading and counting."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import gcd
from typing import TYPE_CHECKING

from seamline.checkpoint.fp8_scheme import BLOCK, WHOLE, Fp8Scheme, Tile
from seamline.checkpoint.tensors import Piece
from seamline.kernels.fp8 import LEAST_BLOCK, MOST_BLOCK, fp8_format
from seamline.kernels.interface import PAGE_TOKENS, Activation, Matrix, Pages
from seamline.planning.shards import grain_of

if TYPE_CHECKING:
    from torch import Tensor


class Role(Enum):
    """How much rounding a matrix can bear."""

    BULK = "bulk"
    SENSITIVE = "sensitive"  # the vocabulary, indexers, and gates whose errors compound: at least 8 bits
    DECISIVE = "decisive"  # a router, whose small errors change which experts run: always float32


@dataclass(frozen=True)
class Precision:
    """The widths that the flags and the checkpoint settle on."""

    stored: str  # what the config says of the checkpoint's weights
    dtype: str
    cache: str
    quantization: str | None
    scheme: Fp8Scheme | None = field(default=None, kw_only=True)

    def expected_tiles(self, linear: Linear) -> list[Tile | None]:
        """Of each piece, from the config alone. FP8 checkpoints seldom touch any but the bulk."""
        scheme = self.scheme if linear.role is Role.BULK else None
        return [scheme.tile(piece.name) if scheme else None for piece in linear.pieces(0)]

    def held_as(self, linear: Linear, stored: str, tiles: Sequence[Tile | None]) -> str:
        """The format of a matrix whose pieces are FP8 with these `tiles`, or floats that `stored` can hold."""
        if any(tiles) and self.quantization in (None, "fp8") and linear.role is not Role.DECISIVE:
            block = linear.block_within(tiles)
            # Float32 holds the very same weights.
            return fp8_format(block) if block >= LEAST_BLOCK and linear.input_grain % 2 == 0 else "float32"
        converts = self.quantization == "fp8" and not self.scheme and linear.role is Role.BULK
        if converts and (block := gcd(BLOCK.columns, linear.grain or WHOLE)) >= LEAST_BLOCK:
            return fp8_format(block)
        return self.format(stored, linear.role, linear.input_grain)

    def format(self, stored: str, role: Role, grain: int) -> str:
        if role is Role.DECISIVE:
            return "float32"
        if self.quantization and self.quantization != "fp8" and grain % 8 == 0:
            return "int8" if role is Role.SENSITIVE else self.quantization
        return "bfloat16" if self.dtype == "bfloat16" else stored


@dataclass(frozen=True)
class Linear:
    """A shard of a projection: `pieces` laid one under another, or one such matrix for each of `members`."""

    pieces: Callable[[int], Sequence[Piece]]
    members: range = range(1)
    grain: int | None = None  # of inputs that are sharded; by default that of the whole input
    scales: Sequence[float] = ()  # one for each piece; the bias is added after it
    biases: Sequence[Piece] = ()
    bias_scales: Sequence[float] = ()
    activation: Activation | None = None
    transposed: bool = False  # the checkpoint has inputs first
    role: Role = Role.BULK
    choice: tuple[int, int] | None = None  # where a row meets only k of n members, as with experts

    @property
    def shape(self) -> tuple[int, int, int]:
        extents = [piece.extent[-2:][:: -1 if self.transposed else 1] for piece in self.pieces(0)]
        return len(self.members), sum(rows for rows, _ in extents), extents[0][1]

    @property
    def source(self) -> tuple[Piece, ...]:
        """Equal where weights are tied."""
        return tuple(self.pieces(self.members.start if self.members else 0))

    @property
    def input_grain(self) -> int:
        return self.grain or grain_of(self.shape[2])

    def block_within(self, tiles: Sequence[Tile | None]) -> int:
        """The longest fp8 block that stays within one tile of each piece, wherever a shard or a head begins."""
        sides = [(tile.rows if self.transposed else tile.columns) if tile else 1 for tile in tiles]
        if set(sides) == {WHOLE}:
            return MOST_BLOCK
        heads = [piece.ranges[0] for member in self.members for piece in self.pieces(member)] if self.transposed else []
        return gcd(
            MOST_BLOCK, *sides, self.grain or WHOLE, *(edge for rows in heads for edge in (rows.start, rows.stop))
        )


def rows_of(*pieces: Piece) -> Callable[[int], Sequence[Piece]]:
    """The `pieces` of a `Linear` that is a single matrix."""
    return lambda _: pieces


class Loader(ABC):
    rows: int  # the most in one step of a DP group
    context: int  # the most tokens of one request

    def ring(self, window: int) -> int:
        """The pages that a request needs for a window. A step stores all its keys before any row attends."""
        return -(-min(window - 1 + self.rows, self.context) // PAGE_TOKENS)

    @abstractmethod
    def matrix(self, linear: Linear) -> Matrix: ...

    @abstractmethod
    def side_by_side(self, *linears: Linear) -> tuple[Tensor, list[Matrix]]:
        """Stacks with the same members, whose data are columns of one uint8 tensor [members, bytes], also returned."""

    @abstractmethod
    def vector(self, *pieces: Piece, then: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Float32: the pieces end to end along their first axis, passed through `then`."""

    @abstractmethod
    def constant(self, values: Sequence[float], dtype: str = "float32") -> Tensor: ...

    @abstractmethod
    def pages(self, heads: int, key_width: int, value_width: int, in_keys: bool, ring: int | None = None) -> Pages:
        """The DP group's pages, or a `ring` of so many for each request, which counts as its state."""

    def attends(self, cache: Pages, heads: int, reach: int | None = None) -> None:  # noqa: B027
        """States, for the cost model, that `heads` queries of each row read at most `reach` tokens of `cache`."""

    @abstractmethod
    def state(self, *shape: int) -> Tensor:
        """Float32 [slots, *shape], for a recurrence."""
