"""A grid of scales, with one for each tile of a matrix."""

from __future__ import annotations

from typing import NamedTuple

from seamline.kernels.formats import WHOLE
from seamline.planning.shards import ceil_div


class Tile(NamedTuple):
    """The weights that share one scale. A side may be `WHOLE`."""

    rows: int
    columns: int

    def transposed(self) -> Tile:
        return Tile(self.columns, self.rows)

    def grid_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many tiles a matrix has along each side."""
        return tuple(1 if side == WHOLE else ceil_div(size, side) for size, side in zip(shape, self, strict=True))

    def __str__(self) -> str:
        if self.columns == WHOLE:
            return "the whole matrix" if self.rows == WHOLE else "each output"
        return f"each group of {self.columns} inputs" if self.rows == 1 else f"each block of {list(self)}"


EACH = Tile(1, 1)
TENSOR = Tile(WHOLE, WHOLE)
CHANNEL = Tile(1, WHOLE)
BLOCK = Tile(128, 128)
MICRO = Tile(1, 32)
