"""An FP8 matrix's scales as a grid of tiles. Their shape tells which kind they are, but for the size of a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.checkpoint.boxes import stored_rows, values_in
from seamline.checkpoint.contents import MISMATCH
from seamline.checkpoint.fp8_scheme import CHANNEL, TENSOR, WHOLE, Tile
from seamline.checkpoint.header import EXPONENTS, FLOAT_BYTES
from seamline.checkpoint.weight_names import View
from seamline.errors import CheckpointError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Grid:
    """Its `shape` and `tile` lie as the weights are stored, whether or not the view transposes them."""

    weights: View
    scales: View
    shape: tuple[int, int]
    tile: Tile

    def at(self, rows: range, columns: range) -> torch.Tensor:
        """The float32 scale of each weight at these rows and columns of the view. The ranges may have steps."""
        import torch

        if not (rows and columns):
            return torch.empty(len(rows), len(columns))
        runs = stored_rows(self.weights, range(rows[0], rows[-1] + 1))
        down = torch.cat([torch.arange(run.start, run.stop) for run in runs])[:: rows.step]
        across = torch.arange(columns.start, columns.stop, columns.step)
        order = -1 if self.weights.transposed else 1
        first, second = (
            at // side if side else at * 0 for at, side in zip((down, across)[::order], self.tile, strict=True)
        )
        spans = tuple(range(int(tiles[0]), int(tiles[-1]) + 1) for tiles in (first, second))
        grid = values_in(self.scales, self.shape, spans).float()
        scales = grid.index_select(1, second - spans[1].start).index_select(0, first - spans[0].start)
        return scales.T if self.weights.transposed else scales


def grid_of(weights: View, declared: Sequence[Tile]) -> Grid:
    """Blocks must be among the `declared`, since several sizes can give one shape."""
    stored, scales, order = weights.stored, weights.scales, -1 if weights.transposed else 1
    if not scales or len(stored.shape) != 2:
        raise CheckpointError(
            f"{weights.stored_name} in {stored.path} is stored as FP8, but is not a matrix with a weight_scale or "
            "weight_scale_inv beside it. Download the checkpoint again, or use the unquantised model."
        )
    if scales.stored.dtype not in (*FLOAT_BYTES, *EXPONENTS):
        raise CheckpointError(
            f"{scales.stored_name} in {scales.stored.path} is stored as {scales.stored.dtype}, which Seamline cannot "
            "load. Use a checkpoint whose scales are floats or E8M0."
        )
    found = [size for size in scales.shape if size != 1]
    # A vector with a scale for each output may be as long as one row of blocks, and must not be taken for that.
    kinds = (*declared, TENSOR, CHANNEL) if len(scales.shape) == 2 else (TENSOR, CHANNEL, *declared)
    for tile in (Tile(*each[::order]) for each in kinds):
        down, across = (1 if side == WHOLE else -(-size // side) for size, side in zip(stored.shape, tile, strict=True))
        squeezed = len(scales.shape) != 2 and found == [size for size in (down, across) if size != 1]
        if squeezed or scales.shape == (down, across):
            return Grid(weights, scales, (down, across), tile)
    blocks = " or ".join(str(list(tile)) for tile in declared)
    raise CheckpointError(
        f"{scales.stored_name} in {scales.stored.path} has shape {list(scales.shape)}, which is not one scale for "
        f"each block of {blocks}, each output or the whole of {list(stored.shape)}. {MISMATCH}"
    )
