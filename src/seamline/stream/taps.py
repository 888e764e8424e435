"""Taps: owned copies of the complete residual after each stage, for finding the first stage that diverges."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from seamline.kernels.operands import Rows


class TapWriter:
    """Each rank writes what it holds into one folder, which works the same on every transport."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank, self._written = folder, rank, 0

    def write(self, stage: int, residual: Rows, states: Tensor, positions: Tensor) -> None:
        if count := int(residual.count):
            tensors = {"rows": residual.data[:count].clone(), "keys": torch.stack([states, positions], 1)[:count]}
            save_file(tensors, self._folder / f"{stage}-{self._rank}-{self._written}.safetensors")
            self._written += 1


def read_taps(folder: Path, stage: int) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Every rank's copy of every row after one stage, with the row's state slot and position."""
    for path in folder.glob(f"{stage}-*.safetensors"):
        tensors = load_file(path)
        yield from zip(map(tuple, tensors["keys"].tolist()), tensors["rows"], strict=True)
