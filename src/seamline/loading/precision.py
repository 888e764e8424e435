"""Chooses the format in which each matrix is held, from the flags and from what the checkpoint stores."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Self

from seamline.checkpoint.config import Config
from seamline.checkpoint.fp8_scheme import BLOCK, WHOLE, Fp8Scheme, Tile
from seamline.checkpoint.tensors import Tensors
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.fp8 import MAX_BLOCK, MIN_BLOCK, fp8_format
from seamline.loading.loader import Linear, Role


@dataclass(frozen=True)
class Precision:
    stored: str  # the dtype of the checkpoint's weights, as its config says
    dtype: str  # of the matmuls' inputs
    cache: str  # the dtype of the KV cache
    quantization: str | None  # --quantization
    scheme: Fp8Scheme | None = field(default=None, kw_only=True)  # of an FP8 checkpoint
    files: Tensors | None = field(default=None, kw_only=True)  # the checkpoint, if it is there to be asked

    def with_files(self, config: Config, name_map: WeightNameMap | None) -> Self:
        """If the config's folder has weights that can be loaded, they tell what to expect, whatever the config says."""
        if not config.folder or config.unloadable:
            return self
        views = config.views(name_map or WeightNameMap())
        return replace(self, files=Tensors(config.folder, views, self.scheme))

    def expected_format(self, linear: Linear) -> str:
        """The format that a matrix will have: by the files if they can tell, and otherwise by the config."""
        if self.files:
            with suppress(CheckpointError):  # the check of the tensors names one that is missing or unreadable
                return self.format_from(self.files, linear)
        return self.held_as(linear, self.stored, self.expected_tiles(linear))

    def format_from(self, tensors: Tensors, linear: Linear) -> str:
        """The format of a matrix that is read from these tensors."""
        names = [piece.name for piece in linear.pieces(0)]
        dtypes = {tensors.dtype(name) for name in names}
        common_dtype = dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"
        return self.held_as(linear, common_dtype, [tensors.tile(name) for name in names])

    def expected_tiles(self, linear: Linear) -> list[Tile | None]:
        """Each piece's FP8 tile, from the config alone. FP8 checkpoints seldom quantise any but the bulk."""
        pieces = linear.pieces(0)
        if self.scheme is None or linear.role is not Role.BULK:
            return [None] * len(pieces)
        return [self.scheme.tile(piece.name) for piece in pieces]

    def held_as(self, linear: Linear, stored: str, tiles: Sequence[Tile | None]) -> str:
        """The format of a matrix whose pieces are FP8 with these `tiles`, or floats that `stored` can hold."""
        stays_fp8 = any(tiles) and self.quantization in (None, "fp8") and linear.role is not Role.DECISIVE
        if stays_fp8:
            block = _longest_block(linear, tiles)
            if block >= MIN_BLOCK and linear.input_grain % 2 == 0:
                return fp8_format(block)
            return "float32"  # which holds the very same weights

        becomes_fp8 = self.quantization == "fp8" and not self.scheme and linear.role is Role.BULK
        if becomes_fp8:
            block = gcd(BLOCK.columns, linear.grain or WHOLE)
            if block >= MIN_BLOCK:
                return fp8_format(block)

        return self.format_of_floats(stored, linear.role, linear.input_grain)

    def format_of_floats(self, stored: str, role: Role, grain: int) -> str:
        """The format of a matrix that is not held as FP8."""
        if role is Role.DECISIVE:
            return "float32"
        if self.quantization and self.quantization != "fp8" and grain % 8 == 0:
            return "int8" if role is Role.SENSITIVE else self.quantization
        return "bfloat16" if self.dtype == "bfloat16" else stored


def _longest_block(linear: Linear, tiles: Sequence[Tile | None]) -> int:
    """The longest FP8 block that stays within one tile of each piece, wherever a shard or a head begins."""
    tile_inputs = []
    for tile in tiles:
        if tile:
            tile_inputs.append(tile.rows if linear.transposed else tile.columns)
        else:
            tile_inputs.append(1)
    if set(tile_inputs) == {WHOLE}:
        return MAX_BLOCK

    head_edges = []
    if linear.transposed:  # each member is then a head, whose inputs are a range of the tensor's rows
        for member in linear.members:
            for piece in linear.pieces(member):
                head_edges += [piece.ranges[0].start, piece.ranges[0].stop]
    return gcd(MAX_BLOCK, *tile_inputs, linear.grain or WHOLE, *head_edges)
