"""An FP8 matrix with a grid of scales. Their shape tells which kind they are, but for the size of a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from seamline.checkpoint.boxes import read_box
from seamline.checkpoint.contents import MISMATCH
from seamline.checkpoint.header import E8M0_DTYPES, FLOAT_BYTES
from seamline.checkpoint.schemes.tiles import CHANNEL, TENSOR, Tile
from seamline.checkpoint.weights import Plain, Quantized, Weight
from seamline.errors import CheckpointError
from seamline.kernels.formats import Format, fp8
from seamline.kernels.quantized_rows import QuantizedRows, as_floats, block_of

if TYPE_CHECKING:
    from torch import Tensor


class Fp8Weight(Quantized):
    def __init__(
        self,
        codes: Plain,
        scales: Plain | None,
        blocks: Sequence[Tile],
        inputs_first: bool = False,
        is_transposed: bool = False,
    ) -> None:
        """A tile must be among the `blocks` that the config declares, since several sizes can give one shape."""
        shape = codes.shape[::-1] if is_transposed else codes.shape
        super().__init__(codes.stored_name, shape, [*codes.parts, *(scales.parts if scales else ())])
        self._codes = codes
        self._scales = scales
        self._blocks = blocks
        self._inputs_first = inputs_first
        self._is_transposed = is_transposed

    @property
    def format(self) -> Format:
        return fp8(self._tile.rows if self._is_transposed else self._tile.columns)

    def read_quantized(self, rows: range, columns: range, format: Format) -> QuantizedRows:
        first_of_each_block = columns[:: format.block]
        if self._is_transposed:
            codes, scales = self._codes.read((columns, rows)).T, self._read_scales(first_of_each_block, rows).T
        else:
            codes, scales = self._codes.read((rows, columns)), self._read_scales(rows, first_of_each_block)
        return QuantizedRows(format, codes, (scales,))

    def entry(self, index: int, inputs_first: bool = False) -> Weight:
        scales = self._scales
        if scales and scales.shape[:1] == self.shape[:1]:  # otherwise all experts share them
            scales = Plain(scales.stored_name, scales.stored.entry(index))
        codes = Plain(self.stored_name, self._codes.stored.entry(index))
        return Fp8Weight(codes, scales, self._blocks, inputs_first, is_transposed=inputs_first)

    def transposed(self) -> Weight:
        return Fp8Weight(self._codes, self._scales, self._blocks, self._inputs_first, not self._is_transposed)

    def _read_scales(self, rows: range, columns: range) -> Tensor:
        """The float32 scale of each weight at these stored rows and columns. The ranges may have strides."""
        import torch

        tile_rows = block_of(torch.arange(rows.start, rows.stop, rows.step), self._tile.rows)
        tile_columns = block_of(torch.arange(columns.start, columns.stop, columns.step), self._tile.columns)
        box = tuple(range(int(tiles[0]), int(tiles[-1]) + 1) for tiles in (tile_rows, tile_columns))
        stored = replace(self._checked_scales.stored, shape=self._tile.grid_shape(self._codes.shape))
        grid = as_floats(read_box(stored, box), "e8m0" if stored.dtype in E8M0_DTYPES else stored.dtype)
        return grid.index_select(1, tile_columns - box[1].start).index_select(0, tile_rows - box[0].start)

    @cached_property
    def _tile(self) -> Tile:
        """As the codes are stored."""
        scales = self._checked_scales
        # A vector with a scale for each output may be as long as one row of blocks, and must not be taken for that.
        is_matrix = len(scales.shape) == 2
        candidates = (*self._blocks, TENSOR, CHANNEL) if is_matrix else (TENSOR, CHANNEL, *self._blocks)
        for candidate in candidates:
            tile = candidate.transposed() if self._inputs_first else candidate
            if _is_grid_of_shape(scales, tile.grid_shape(self._codes.shape)):
                return tile
        blocks = " or ".join(str(list(tile)) for tile in self._blocks)
        raise CheckpointError(
            f"{scales.stored_name} in {scales.path} has shape {list(scales.shape)}, which is not one scale for "
            f"each block of {blocks}, each output or the whole of {list(self._codes.shape)}. {MISMATCH}"
        )

    @property
    def _checked_scales(self) -> Plain:
        scales = self._scales
        if not scales or len(self.shape) != 2:
            raise CheckpointError(
                f"{self.stored_name} in {self.path} is stored as FP8, but is not a matrix with a weight_scale "
                "or weight_scale_inv beside it. Download the checkpoint again, or use the unquantised model."
            )
        if scales.stored.dtype not in (*FLOAT_BYTES, *E8M0_DTYPES):
            raise CheckpointError(
                f"{scales.stored_name} in {scales.path} is stored as {scales.stored.dtype}, which Seamline cannot "
                "load. Use a checkpoint whose scales are floats or E8M0."
            )
        return scales


def _is_grid_of_shape(scales: Plain, shape: tuple[int, ...]) -> bool:
    """Scales that are not stored as a matrix may have more or fewer axes of length 1."""
    if len(scales.shape) == 2:
        return scales.shape == shape
    return _squeezed(scales.shape) == _squeezed(shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
