"""FP8 weights: an E4M3 code for each weight, and a float32 scale for each output and each block of its inputs.

The format "fp8/128" has blocks of 128 inputs. A block is a power of two, and a row's last may be short. A weight is
`code * scale`, so a checkpoint's tiles of any height fit, with their scale repeated for each row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from seamline.kernels.operands import Matrix

LARGEST_CODE = 448.0
MIN_BLOCK, MAX_BLOCK = 8, 4096
_ALIGNMENT = 16


def fp8_format(block: int) -> str:
    return f"fp8/{block}"


def fp8_block(format: str) -> int | None:
    """The block size of an fp8 format, or None for any other format."""
    return int(format.removeprefix("fp8/")) if format.startswith("fp8/") else None


@dataclass(frozen=True, eq=False)
class Fp8Rows:
    """Rows of FP8 weights with their scales. Neither tensor need be contiguous."""

    codes: Tensor  # float8_e4m3fn [..., rows, inputs]
    scales: Tensor  # float32 [..., rows, blocks]
    block: int

    @classmethod
    def rounded(cls, weights: Tensor, block: int) -> Fp8Rows:
        """The nearest codes, under scales that take each block's largest weight to the largest code."""
        import torch

        rows, inputs = weights.shape
        padded = torch.nn.functional.pad(weights.float(), (0, -inputs % block))
        blocks = padded.reshape(rows, _num_blocks(inputs, block), block)
        scales = (blocks.abs().amax(-1) / LARGEST_CODE).clamp_min(torch.finfo(torch.float32).tiny)
        codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn)
        return cls(codes.flatten(1)[:, :inputs], scales, block)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> Fp8Rows:
        return Fp8Rows(self.codes[index], self.scales[index], self.block)

    def float(self) -> Tensor:
        """The weights themselves."""
        inputs = self.codes.shape[-1]
        scale_per_weight = self.scales.repeat_interleave(min(self.block, inputs), -1)[..., :inputs]
        return self.codes.float() * scale_per_weight


def pack_planes(
    weights: Iterable[Tensor | Fp8Rows], shape: tuple[int, int, int], block: int, device: torch.device | str = "cpu"
) -> Tensor:
    """`Matrix.data` in the plainest layout: each matrix is its codes and then its scales, both row by row."""
    import torch

    stack, outputs, inputs = shape
    data = torch.zeros(stack, sum(_plane_bytes(outputs, inputs, block)), dtype=torch.uint8, device=device)
    planes = _planes(data, outputs, inputs, block)
    filled = 0
    for piece in filter(len, weights):
        assert isinstance(piece, Fp8Rows)
        slot, first = divmod(filled, outputs)
        rows = planes[slot][first : first + len(piece)]
        rows.codes.copy_(piece.codes)
        rows.scales.copy_(piece.scales)
        filled += len(piece)
    return data


def planes_of(matrix: Matrix) -> Fp8Rows:
    """Views [stack, outputs, ...] of what `pack_planes` made."""
    block = fp8_block(matrix.format)
    assert block
    return _planes(matrix.data, matrix.outputs, matrix.inputs, block)


def _num_blocks(inputs: int, block: int) -> int:
    return (inputs + block - 1) // block


def _plane_bytes(outputs: int, inputs: int, block: int) -> list[int]:
    """The aligned sizes of one matrix's codes and of its scales."""
    code_bytes = outputs * inputs
    scale_bytes = 4 * outputs * _num_blocks(inputs, block)
    return [size + -size % _ALIGNMENT for size in (code_bytes, scale_bytes)]


def _planes(data: Tensor, outputs: int, inputs: int, block: int) -> Fp8Rows:
    import torch

    def plane(part: Tensor, dtype: torch.dtype, width: int) -> Tensor:
        shape = (len(data), outputs, width)
        if not all(shape):
            return data.new_empty(shape, dtype=dtype)
        return part.view(dtype)[:, : outputs * width].view(shape)

    code_bytes, scale_bytes = data.split(_plane_bytes(outputs, inputs, block), 1)
    codes = plane(code_bytes, torch.float8_e4m3fn, inputs)
    scales = plane(scale_bytes, torch.float32, _num_blocks(inputs, block))
    return Fp8Rows(codes, scales, block)
