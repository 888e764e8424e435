"""The format in which each matrix is held."""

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
from seamline.kernels.fp8 import LEAST_BLOCK, MOST_BLOCK, fp8_format
from seamline.loading.loader import Linear, Role


@dataclass(frozen=True)
class Precision:
    """The widths that the flags and the checkpoint settle on."""

    stored: str  # what the config says of the checkpoint's weights
    dtype: str
    cache: str
    quantization: str | None
    scheme: Fp8Scheme | None = field(default=None, kw_only=True)
    files: Tensors | None = field(default=None, kw_only=True)

    def with_files(self, config: Config, name_map: WeightNameMap | None) -> Self:
        """If the config's folder has weights that can be loaded, they tell what to expect, whatever the config says."""
        if not config.folder or config.unloadable:
            return self
        return replace(self, files=Tensors(config.folder, config.views(name_map or WeightNameMap()), self.scheme))

    def expected_format(self, linear: Linear) -> str:
        if self.files:
            with suppress(CheckpointError):  # the check of the tensors names one that is missing or unreadable
                return self.format_from(self.files, linear)
        return self.held_as(linear, self.stored, self.expected_tiles(linear))

    def format_from(self, tensors: Tensors, linear: Linear) -> str:
        names = [piece.name for piece in linear.pieces(0)]
        stored = {tensors.dtype(name) for name in names}
        common = stored.pop() if len(stored) == 1 and stored <= {"bfloat16", "float16"} else "float32"
        return self.held_as(linear, common, [tensors.tile(name) for name in names])

    def expected_tiles(self, linear: Linear) -> list[Tile | None]:
        """Of each piece, from the config alone. FP8 checkpoints seldom touch any but the bulk."""
        scheme = self.scheme if linear.role is Role.BULK else None
        return [scheme.tile(piece.name) if scheme else None for piece in linear.pieces(0)]

    def held_as(self, linear: Linear, stored: str, tiles: Sequence[Tile | None]) -> str:
        """The format of a matrix whose pieces are FP8 with these `tiles`, or floats that `stored` can hold."""
        if any(tiles) and self.quantization in (None, "fp8") and linear.role is not Role.DECISIVE:
            block = _longest_block(linear, tiles)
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


def _longest_block(linear: Linear, tiles: Sequence[Tile | None]) -> int:
    """The longest fp8 block that stays within one tile of each piece, wherever a shard or a head begins."""
    sides = [(tile.rows if linear.transposed else tile.columns) if tile else 1 for tile in tiles]
    if set(sides) == {WHOLE}:
        return MOST_BLOCK
    members = linear.members if linear.transposed else ()
    heads = [piece.ranges[0] for member in members for piece in linear.pieces(member)]
    return gcd(MOST_BLOCK, *sides, linear.grain or WHOLE, *(edge for rows in heads for edge in (rows.start, rows.stop)))
