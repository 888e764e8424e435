"""A GGUF file's tensors as weights, still under llama.cpp's names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from seamline.checkpoint.boxes import read_box
from seamline.checkpoint.gguf.block_types import BLOCK_TYPES
from seamline.checkpoint.gguf.header import REMEDY
from seamline.checkpoint.gguf.widened_types import WIDENED_TYPES
from seamline.checkpoint.header import FLOAT_BYTES, INTEGER_BYTES, StoredTensor
from seamline.checkpoint.weights import Plain, Quantized, Weight
from seamline.errors import CheckpointError
from seamline.kernels.formats import NVFP4, Format
from seamline.kernels.quantized_rows import QuantizedRows
from seamline.planning.shards import ceil_div

TYPES = BLOCK_TYPES | WIDENED_TYPES

# Seamline rounds neither activations nor the cache by a checkpoint's scales.
_ACTIVATION_SCALE = re.compile(r"\.(input|k|v)_scale$")


def as_weights(tensors: Mapping[str, StoredTensor]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, stored in tensors.items():
        if stored.dtype in FLOAT_BYTES or stored.dtype in INTEGER_BYTES:
            weights[name] = Plain(name, stored)
        elif stored.dtype not in TYPES:
            raise CheckpointError(
                f"{name} in {stored.path} is of type {stored.dtype}, which Seamline cannot load. "
                "Use a file of the types in docs/gguf.md."
            )
        elif stored.dtype == NVFP4.name:
            weights[name] = NvFp4Weight(name, stored, tensors.get(_scale_name(name)))
        else:
            weights[name] = BlockWeight(name, stored)
    joined = {_scale_name(name) for name, weight in weights.items() if isinstance(weight, NvFp4Weight)}
    return {name: weights[name] for name in weights if name not in joined and not _ACTIVATION_SCALE.search(name)}


def _scale_name(weight_name: str) -> str:
    return f"{weight_name.removesuffix('.weight')}.scale"


class BlockWeight(Quantized):
    """A matrix, or a stack of them, whose rows are ggml's blocks."""

    def __init__(self, stored_name: str, stored: StoredTensor) -> None:
        if len(stored.shape) < 2:
            raise CheckpointError(f"{stored_name} in {stored.path} is a vector, but is quantised. {REMEDY}")
        super().__init__(stored_name, stored.shape, [stored])
        self._stored = stored
        self._type = TYPES[stored.dtype]

    @property
    def format(self) -> Format:
        return self._type.format

    def read_quantized(self, rows: range, columns: range, format: Format) -> QuantizedRows:
        whole_blocks, first_column = self._read_blocks(rows, columns)
        if format.planes == whole_blocks.format.planes and whole_blocks.codes.shape[1] == len(columns):
            return replace(whole_blocks, format=format)
        return whole_blocks.columns(range(columns.start - first_column, columns.stop - first_column), format)

    def entry(self, index: int, inputs_first: bool = False) -> Weight:
        matrix = BlockWeight(self.stored_name, self._stored.entry(index))
        return matrix.transposed() if inputs_first else matrix

    def _read_blocks(self, rows: range, columns: range) -> tuple[QuantizedRows, int]:
        """The blocks that hold these columns, and the column with which they begin."""
        import torch

        num_rows, num_columns = self.shape
        row_bytes = self._stored.size_bytes // num_rows
        block_bytes = self._type.layout.itemsize
        block = num_columns * block_bytes // row_bytes
        first, stop = columns.start // block, ceil_div(columns.stop, block)

        as_bytes = replace(self._stored, dtype="U8", shape=(num_rows, row_bytes))
        data = read_box(as_bytes, (rows, range(first * block_bytes, stop * block_bytes)))
        decoded = self._type.decode(data.numpy().reshape(-1).view(self._type.layout))
        # A lone block's field counts as contiguous whatever its stride, which PyTorch refuses.
        dense = [array.copy() if array.size == 1 else np.ascontiguousarray(array) for array in decoded]
        codes, *planes = (torch.from_numpy(array).view(len(rows), -1) for array in dense)
        return QuantizedRows(self._type.format, codes, tuple(planes)), first * block


class NvFp4Weight(BlockWeight):
    """Each matrix may have one more scale, in a tensor of its own."""

    def __init__(self, stored_name: str, stored: StoredTensor, scales: StoredTensor | None) -> None:
        super().__init__(stored_name, stored)
        self._scales = scales
        if scales is None:
            return
        self.parts += (scales,)
        num_matrices = stored.shape[0] if len(stored.shape) > 2 else 1
        if scales.dtype != "float32" or scales.shape != (num_matrices,):
            raise CheckpointError(
                f"{_scale_name(stored_name)} in {scales.path} is not one float32 for each matrix. {REMEDY}"
            )

    @property
    def format(self) -> Format:
        return NVFP4

    def entry(self, index: int, inputs_first: bool = False) -> Weight:
        scale = replace(self._scales.entry(index), shape=(1,)) if self._scales else None
        matrix = NvFp4Weight(self.stored_name, self._stored.entry(index), scale)
        return matrix.transposed() if inputs_first else matrix

    def _read_blocks(self, rows: range, columns: range) -> tuple[QuantizedRows, int]:
        import torch

        blocks, first_column = super()._read_blocks(rows, columns)
        scale = read_box(self._scales, (range(1),)) if self._scales else torch.ones(1)
        return QuantizedRows(NVFP4, blocks.codes, (*blocks.planes, scale.expand(len(rows), 1))), first_column
