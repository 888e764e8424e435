"""A checkpoint's tensors, read a box at a time, so that a rank touches only its own shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, KeysView, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from seamline.checkpoint.boxes import read_box
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import CONFIG, MISMATCH
from seamline.checkpoint.fp8_scheme import BLOCK, WHOLE, Fp8Scheme, Tile
from seamline.checkpoint.header import FLOAT_BYTES, FP8, INTEGER_BYTES
from seamline.checkpoint.index import stored_in
from seamline.checkpoint.scale_grid import ScaleGrid
from seamline.checkpoint.weight_names import OPTIONAL_PREFIXES, View, WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.fp8 import Fp8Rows

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TensorSlice:
    """A box of the stored tensor `name`, whose whole shape is `shape`: one range for each axis."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[range, ...]

    def __post_init__(self) -> None:
        for part, size in zip(self.ranges, self.shape, strict=True):
            assert part.step == 1, self
            assert not part or 0 <= part.start < part.stop <= size, self

    @classmethod
    def whole(cls, name: str, *shape: int) -> TensorSlice:
        return cls(name, shape, tuple(map(range, shape)))

    def along(self, axis: int, part: range) -> TensorSlice:
        """This box with `part` as its range on one axis. `part` counts in the stored tensor, and may be empty."""
        ranges = list(self.ranges)
        ranges[axis] = part
        return TensorSlice(self.name, self.shape, tuple(ranges))

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape of the box itself."""
        return tuple(map(len, self.ranges))

    @property
    def size(self) -> int:
        return math.prod(self.extent)


class Tensors:
    """The tensors of a folder, as blocks name them. Only `read` and `read_fp8` import torch."""

    def __init__(self, folder: Path, views: Mapping[str, View], scheme: Fp8Scheme | None = None) -> None:
        self._folder = folder
        self._views = dict(views)
        groups = scheme.groups if scheme else ()
        blocks = [group.tile for group in groups if group.tile.columns != WHOLE]
        # Where the config names no block, transformers takes the usual one.
        self._declared_blocks = blocks or [BLOCK]

    @classmethod
    def open(cls, folder: Path, name_map: WeightNameMap | None = None, config: Config | None = None) -> Tensors:
        """The `config` gives the size of FP8 blocks. By default it is the folder's own, if there is one."""
        name_map = name_map or WeightNameMap()
        views = name_map.views(stored_in(folder))
        if config is None and (folder / CONFIG).exists():
            config = Config.read(folder)
        return cls(folder, views, config.fp8 if config else None)

    @property
    def names(self) -> KeysView[str]:
        return self._views.keys()

    def dtype(self, name: str) -> str:
        """The name in torch of the dtype that `read` gives: float32, bfloat16, float16 or float64."""
        view = self._view(name)
        if self.tile(name):
            return "float32"
        if view.stored.dtype not in FLOAT_BYTES:
            raise CheckpointError(
                f"{view.stored_name} in {view.stored.path} is stored as {view.stored.dtype}, which Seamline cannot "
                "load. Use an FP8 (E4M3) checkpoint, or the unquantised model with --quantization to make it smaller."
            )
        return view.stored.dtype

    def tile(self, name: str) -> Tile | None:
        """How many weights share a scale, counted from the first row and column, if the tensor is FP8."""
        view = self._view(name)
        if view.stored.dtype != FP8:
            return None
        tile = ScaleGrid.of(view, self._declared_blocks).tile
        if view.transposed:
            tile = tile.transposed()
        if tile.rows == WHOLE:
            return tile
        # A part of a fused module may begin or end within a stored tile.
        tile_rows = tile.rows
        for rows in view.row_ranges or ():
            tile_rows = math.gcd(tile_rows, rows.start, rows.stop)
        return Tile(tile_rows, tile.columns)

    def verify(self, needed: Mapping[str, tuple[int, ...]], skippable: Callable[[str], bool]) -> None:
        """Check that the `needed` tensors are there in those shapes, and that every other one is `skippable`."""
        missing = [name for name in needed if name not in self._views]
        if missing:
            raise CheckpointError(f"{self._folder} lacks {_first_few(missing)}. {MISMATCH}")
        for name, shape in needed.items():
            self._checked_view(name, shape)

        unexpected = set()
        for name, view in self._views.items():
            if name not in needed and not name.startswith(OPTIONAL_PREFIXES) and not skippable(name):
                unexpected.add(view.stored_name)
        if unexpected:
            names = _first_few(sorted(unexpected))
            raise CheckpointError(f"{self._folder} has {names}, for which this architecture has no place. {MISMATCH}")

    def keep_open(self, names: Iterable[str]) -> None:
        """For tensors that are read long after the start, when their files may have been replaced or deleted."""
        for view in map(self._view, names):
            view.stored.file.keep_open()
            if view.scales:
                view.scales.stored.file.keep_open()

    def read(self, piece: TensorSlice) -> torch.Tensor:
        """A copy of the piece as `dtype(name)`. It need not be contiguous."""
        view = self._checked_view(piece.name, piece.shape)
        if view.stored.dtype == FP8:
            return self.read_fp8(piece, 1).float()
        return read_box(view, piece.shape, piece.ranges)

    def read_fp8(self, piece: TensorSlice, block: int, transposed: bool = False) -> Fp8Rows:
        """The codes and scales of a piece, or of its transpose. Each `block` of a row must lie within one tile."""
        view = self._checked_view(piece.name, piece.shape)
        rows, columns = piece.ranges
        codes = read_box(view, view.shape, (rows, columns))
        grid = ScaleGrid.of(view, self._declared_blocks)
        # Each block takes the scale of its first weight.
        if transposed:
            return Fp8Rows(codes.T, grid.read(rows[::block], columns).T, block)
        return Fp8Rows(codes, grid.read(rows, columns[::block]), block)

    def integers(self, name: str) -> list[int]:
        """A vector of int32 or int64."""
        view = self._view(name)
        stored = view.stored
        if stored.dtype not in INTEGER_BYTES or len(stored.shape) != 1:
            raise CheckpointError(
                f"{view.stored_name} in {stored.path} is {stored.dtype} of shape {list(stored.shape)}, "
                f"and must be a vector of I32 or I64. {MISMATCH}"
            )
        data = bytearray(stored.size_bytes)
        stored.file.read_into(memoryview(data), stored.offset_bytes)
        values: list[int] = np.frombuffer(data, dtype=f"<i{INTEGER_BYTES[stored.dtype]}").tolist()
        return values

    def _view(self, name: str) -> View:
        if name not in self._views:
            raise CheckpointError(f"{self._folder} lacks the tensor {name}. {MISMATCH}")
        return self._views[name]

    def _checked_view(self, name: str, shape: tuple[int, ...]) -> View:
        self.dtype(name)  # refuses a tensor that is missing, or of a type that cannot be loaded
        view = self._views[name]
        if view.shape != tuple(shape) and not _is_wrapped_vector(view, shape):
            part = "" if view.shape == view.stored.shape else f" for {name}"
            raise CheckpointError(
                f"{view.stored_name} in {view.stored.path} has shape {list(view.shape)}{part}, "
                f"but the config implies {list(shape)}. {MISMATCH}"
            )
        return view


def _is_wrapped_vector(view: View, shape: tuple[int, ...]) -> bool:
    """Some checkpoints give a vector axes of length 1 around it."""
    if view.row_ranges is not None or view.scales or len(shape) != 1:
        return False
    return shape[0] == math.prod(view.shape) and shape[0] in view.shape


def _first_few(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown
