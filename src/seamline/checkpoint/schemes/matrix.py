"""Reads a box of a quantised matrix in any encoding."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from seamline.checkpoint.boxes import read_box
from seamline.checkpoint.schemes.encoding import SCALE_DTYPES, Encoding, Part
from seamline.checkpoint.schemes.fitting import Module, misfit
from seamline.checkpoint.weights import Quantized, Transposed, Weight
from seamline.errors import CheckpointError
from seamline.kernels.formats import Format
from seamline.kernels.quantized_rows import QuantizedRows, as_floats, block_of

if TYPE_CHECKING:
    from torch import Tensor


class EncodedMatrix(Quantized):
    def __init__(self, module: Module, encoding: Encoding, fits: bool) -> None:
        """Unless the module `fits` the encoding, asking for the format says why not."""
        codes = module.codes
        shape = encoding.matrix_shape(codes.shape) if len(codes.shape) == 2 else codes.shape
        super().__init__(codes.stored_name, shape, [tensor.stored for tensor in module.tensors])
        self._module = module
        self._encoding = encoding
        self._fits = fits

    @property
    def format(self) -> Format:
        if not self._fits:
            raise CheckpointError(misfit(self._module, self._encoding))
        return self._format

    @cached_property
    def _format(self) -> Format:
        scale_dtypes = tuple(self._module.tensor(part).stored.dtype for part in self._encoding.scales)
        return self._encoding.format(self.shape[1], scale_dtypes)

    def read_quantized(self, rows: range, columns: range, format: Format) -> QuantizedRows:
        encoding = self._encoding
        group_of = self._read_groups(columns)
        codes = encoding.codes.read(self._module.codes.stored, self.shape, rows, columns)
        planes = []
        for part, level in zip(encoding.planes, format.planes, strict=True):
            # With act-order, any input may be in any group.
            first_of_each_block = (range(self.shape[1]) if format.groups else columns)[:: level.block]
            planes.append(self._read_plane(part, rows, first_of_each_block))
        return QuantizedRows(format, codes, tuple(planes), group_of)

    def transposed(self) -> Weight:
        if self._fits and self._encoding.is_fp8:
            return EncodedMatrix(self._module, self._encoding.transposed, fits=True)
        return Transposed(self)

    def _read_plane(self, part: Part, rows: range, columns: range) -> Tensor:
        """The number of each weight at these rows and columns. The columns have a stride that skips no tile."""
        import torch

        stored = self._module.tensor(part).stored
        tiles = [
            block_of(torch.arange(indices.start, indices.stop, indices.step), side)
            for indices, side in zip((rows, columns), part.tile, strict=True)
        ]
        box = [range(int(along[0]), int(along[-1]) + 1) for along in tiles]
        plane = part.read(stored, self.shape, *box)
        if self._encoding.is_fp8:
            plane = as_floats(plane, SCALE_DTYPES.get(stored.dtype, stored.dtype))
        for axis in (1, 0):
            if len(tiles[axis]) != len(box[axis]):
                plane = plane.index_select(axis, tiles[axis] - box[axis].start)
        return plane

    def _read_groups(self, columns: range) -> Tensor | None:
        """Each input's group, or None if groups are consecutive."""
        import torch

        if not self._encoding.group_index:
            return None
        tensor = self._module.others[self._encoding.group_index]
        group_of = read_box(tensor.stored, (columns,))
        tile = self._encoding.scales[0].tile
        groups = tile.grid_shape(self.shape)[1]
        for group in map(int, group_of.aminmax()):
            if not 0 <= group < groups:
                raise CheckpointError(
                    f"{tensor.stored_name} in {tensor.path} names group {group}, but there are scales for groups 0 to "
                    f"{groups - 1}. Download the checkpoint again, or use the unquantised model."
                )
        if self.format.groups:
            return group_of.int()
        if (group_of != block_of(torch.arange(columns.start, columns.stop), tile.columns)).any():
            raise CheckpointError(
                f"{tensor.stored_name} in {tensor.path} reorders the inputs, but the config says that groups are "
                "consecutive. In its quantization_config, set desc_act to true and static_groups to false."
            )
        return None
