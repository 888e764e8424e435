"""How a block asks for its weights and caches. One `load` method thus serves both loading and counting."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from seamline.checkpoint.tensors import Piece
from seamline.kernels.operands import PAGE_TOKENS, Activation, Matrix, Pages
from seamline.planning.shards import grain_of

if TYPE_CHECKING:
    from torch import Tensor


class Role(Enum):
    """How much rounding a matrix can bear."""

    BULK = "bulk"
    SENSITIVE = "sensitive"  # the vocabulary, indexers, and gates whose errors compound: at least 8 bits
    DECISIVE = "decisive"  # a router, whose small errors change which experts run: always float32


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


def rows_of(*pieces: Piece) -> Callable[[int], Sequence[Piece]]:
    """The `pieces` of a `Linear` that is a single matrix."""
    return lambda _: pieces


class Loader(ABC):
    def __init__(self, rows: int, context: int, keeps_rings: bool) -> None:
        """A step of a DP group has at most `rows`, and a request `context` tokens.

        Without rings a window lies in pages, which prefixes share. A draft needs that: it runs behind the target, so
        no snapshot has its state.
        """
        self.rows, self.context, self.keeps_rings = rows, context, keeps_rings

    def ring(self, window: int | None) -> int | None:
        """The pages that a request needs for a window. A step stores all its keys before any row attends."""
        return -(-min(window - 1 + self.rows, self.context) // PAGE_TOKENS) if window and self.keeps_rings else None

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
