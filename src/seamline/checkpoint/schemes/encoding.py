"""The record of how one quantised matrix is stored: its tensors' names, types, shapes and packing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from seamline.checkpoint.boxes import read_box
from seamline.checkpoint.header import E8M0_DTYPES, FP8, StoredTensor
from seamline.checkpoint.schemes.packing import OUTPUTS, Packing
from seamline.checkpoint.schemes.tiles import EACH, Tile
from seamline.kernels.formats import WHOLE, Format, Scales, fp8

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]

FLOAT_DTYPES = ("float16", "bfloat16", "float32")
SCALE_DTYPES = {FP8: "e4m3"} | dict.fromkeys(E8M0_DTYPES, "e8m0")  # the format's names, where a file's differ


@dataclass(frozen=True)
class Part:
    """One tensor of a quantised matrix. It holds a grid with a number for each tile of the weights."""

    suffixes: tuple[str, ...]  # its possible names. One with a dot follows the module's name, and others the weight's
    dtypes: tuple[str, ...]  # the usual one first
    tile: Tile = EACH
    packing: Packing | None = None
    inputs_first: bool = False  # the grid is stored transposed
    divides: bool = False  # of a scale
    follows_model: bool = False  # its usual type is that of the unquantised weights

    def find(self, suffixes: Mapping[str, object]) -> str | None:
        return next((suffix for suffix in self.suffixes if suffix in suffixes), None)

    def stored_shape(self, matrix: Shape) -> Shape:
        grid = list(self.tile.grid_shape(matrix))
        if self.packing:
            grid[self.packing.axis] = self.packing.count_words(grid[self.packing.axis])
        return tuple(grid[::-1] if self.inputs_first else grid)

    def can_have(self, shape: Shape, matrix: Shape) -> bool:
        """A grid that is not stored as a matrix may have more or fewer axes of length 1."""
        expected = self.stored_shape(matrix)
        if len(shape) == 2:
            return shape == expected
        # A vector with a scale for each output may be as long as one row of blocks, and must not be taken for that.
        if len(shape) < 2 and self.tile.grid_shape(matrix)[1] != 1:
            return False
        return _squeezed(shape) == _squeezed(expected)

    def read(self, stored: StoredTensor, matrix: Shape, rows: range, columns: range) -> Tensor:
        """A box of the grid. Integers and floats of 8 bits come as bytes."""
        box = [rows, columns]
        if self.packing:
            box[self.packing.axis] = self.packing.words_of(box[self.packing.axis])
        stored = replace(stored, shape=self.stored_shape(matrix))
        words = read_box(stored, tuple(box[::-1])).T if self.inputs_first else read_box(stored, tuple(box))
        if not self.packing:
            return words
        return self.packing.unpack(words, rows if self.packing.axis == OUTPUTS else columns)


@dataclass(frozen=True)
class Encoding:
    values: Format  # what the codes stand for, without any scales
    codes: Part
    scales: tuple[Part, ...]  # the finest first
    zero_points: Part | None = None
    group_index: str | None = None  # the suffix of a vector with each input's group
    reorders: bool = False  # act-order: without it, that vector must give consecutive groups

    @property
    def planes(self) -> tuple[Part, ...]:
        """In the order of the format's."""
        return (*self.scales, self.zero_points) if self.zero_points else self.scales

    @property
    def suffixes(self) -> list[str]:
        """Of all that may lie beside the codes."""
        suffixes = [suffix for part in self.planes for suffix in part.suffixes]
        return [*suffixes, self.group_index] if self.group_index else suffixes

    @property
    def is_fp8(self) -> bool:
        return not self.values.is_integer

    def matrix_shape(self, codes: Shape) -> Shape:
        """[outputs, inputs], from the shape of the stored codes."""
        shape = list(codes[::-1] if self.codes.inputs_first else codes)
        if packing := self.codes.packing:
            shape[packing.axis] = packing.count_numbers(shape[packing.axis])
        return tuple(shape)

    def format(self, inputs: int, scale_dtypes: tuple[str, ...]) -> Format:
        """Of a matrix with so many inputs, whose scales are stored in these types."""
        if (inputs, scale_dtypes) not in self._formats:
            self._formats[inputs, scale_dtypes] = self._new_format(inputs, scale_dtypes)
        return self._formats[inputs, scale_dtypes]

    @cached_property
    def _formats(self) -> dict[tuple[int, tuple[str, ...]], Format]:
        return {}

    def _new_format(self, inputs: int, scale_dtypes: tuple[str, ...]) -> Format:
        finest = self.scales[0].tile
        if self.is_fp8:
            return fp8(finest.columns)
        scales = tuple(
            Scales(SCALE_DTYPES.get(dtype, dtype), part.tile.columns, part.divides)
            for part, dtype in zip(self.scales, scale_dtypes, strict=True)
        )
        format = replace(self.values, scales=scales)
        if self.zero_points:
            packing = self.zero_points.packing
            is_narrow = packing is not None and packing.bits <= 4
            format = replace(format, zero=0, zero_points=(Scales("uint4" if is_narrow else "uint8", finest.columns),))
        if self.reorders and finest.columns != WHOLE and inputs > finest.columns:
            format = replace(format, groups=finest.grid_shape((1, inputs))[1])
        return format

    @cached_property
    def stored_transposed(self) -> Encoding:
        """For the same matrix, if each of its tensors is stored the other way round."""
        codes, *planes = (replace(part, inputs_first=not part.inputs_first) for part in (self.codes, *self.planes))
        zero_points = planes.pop() if self.zero_points else None
        return replace(self, codes=codes, scales=tuple(planes), zero_points=zero_points)

    @cached_property
    def transposed(self) -> Encoding:
        """For the transposed matrix, from the same tensors. Only FP8's scales may span outputs as well as inputs."""
        assert self.is_fp8
        scales = tuple(replace(part, tile=part.tile.transposed()) for part in self.scales)
        return replace(self, scales=scales).stored_transposed


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
