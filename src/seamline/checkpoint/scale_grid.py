"""An FP8 matrix's scales as a grid of tiles. Their shape tells which kind they are, but for the size of a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.checkpoint.boxes import read_box, stored_row_ranges
from seamline.checkpoint.contents import MISMATCH
from seamline.checkpoint.fp8_scheme import CHANNEL, TENSOR, WHOLE, Tile
from seamline.checkpoint.header import E8M0_DTYPES, FLOAT_BYTES
from seamline.checkpoint.weight_names import View
from seamline.errors import CheckpointError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ScaleGrid:
    """Its `shape` and `tile` lie as the weights are stored, whether or not the view transposes them."""

    weights: View
    scales: View
    shape: tuple[int, int]
    tile: Tile

    @classmethod
    def of(cls, weights: View, declared_blocks: Sequence[Tile]) -> ScaleGrid:
        """Blocks must be among those that the config declares, since several sizes can give one shape."""
        scales = _checked_scales(weights)
        if len(scales.shape) == 2:
            candidates = (*declared_blocks, TENSOR, CHANNEL)
        else:
            # A vector with a scale for each output may be as long as one row of blocks, and must not be taken for that.
            candidates = (TENSOR, CHANNEL, *declared_blocks)

        num_rows, num_columns = weights.stored.shape
        for candidate in candidates:
            tile = candidate.transposed() if weights.transposed else candidate
            shape = (_num_tiles(num_rows, tile.rows), _num_tiles(num_columns, tile.columns))
            if _is_grid_of_shape(scales, shape):
                return cls(weights, scales, shape, tile)
        blocks = " or ".join(str(list(tile)) for tile in declared_blocks)
        raise CheckpointError(
            f"{scales.stored_name} in {scales.stored.path} has shape {list(scales.shape)}, which is not one scale for "
            f"each block of {blocks}, each output or the whole of {list(weights.stored.shape)}. {MISMATCH}"
        )

    def read(self, rows: range, columns: range) -> torch.Tensor:
        """The float32 scale of each weight at these rows and columns of the view. The ranges may have strides."""
        import torch

        if not rows or not columns:
            return torch.empty(len(rows), len(columns))
        row_ranges = stored_row_ranges(self.weights, range(rows[0], rows[-1] + 1))
        stored_rows = torch.cat([torch.arange(part.start, part.stop) for part in row_ranges])[:: rows.step]
        stored_columns = torch.arange(columns.start, columns.stop, columns.step)
        if self.weights.transposed:
            stored_rows, stored_columns = stored_columns, stored_rows

        tile_rows = _tile_indices(stored_rows, self.tile.rows)
        tile_columns = _tile_indices(stored_columns, self.tile.columns)
        row_range = range(int(tile_rows[0]), int(tile_rows[-1]) + 1)
        column_range = range(int(tile_columns[0]), int(tile_columns[-1]) + 1)
        grid = read_box(self.scales, self.shape, (row_range, column_range)).float()
        scales = grid.index_select(1, tile_columns - column_range.start).index_select(0, tile_rows - row_range.start)
        return scales.T if self.weights.transposed else scales


def _checked_scales(weights: View) -> View:
    scales = weights.scales
    if not scales or len(weights.stored.shape) != 2:
        raise CheckpointError(
            f"{weights.stored_name} in {weights.stored.path} is stored as FP8, but is not a matrix with a weight_scale "
            "or weight_scale_inv beside it. Download the checkpoint again, or use the unquantised model."
        )
    if scales.stored.dtype not in (*FLOAT_BYTES, *E8M0_DTYPES):
        raise CheckpointError(
            f"{scales.stored_name} in {scales.stored.path} is stored as {scales.stored.dtype}, which Seamline cannot "
            "load. Use a checkpoint whose scales are floats or E8M0."
        )
    return scales


def _is_grid_of_shape(scales: View, shape: tuple[int, int]) -> bool:
    """Scales that are not stored as a matrix may have more or fewer axes of length 1."""
    if len(scales.shape) == 2:
        return scales.shape == shape
    return _squeezed(scales.shape) == _squeezed(shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _num_tiles(size: int, side: int) -> int:
    return 1 if side == WHOLE else (size + side - 1) // side


def _tile_indices(indices: torch.Tensor, side: int) -> torch.Tensor:
    return indices.new_zeros(len(indices)) if side == WHOLE else indices // side
