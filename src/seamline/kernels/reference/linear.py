"""A `Matrix` applied in plain PyTorch, with its LoRA terms, and grain by grain in an exact sum."""

import torch
from torch import Tensor

from seamline.kernels.fp8 import Fp8Rows, fp8_block, planes_of
from seamline.kernels.operands import Matrix
from seamline.kernels.reference.activations import activate
from seamline.kernels.reference.rounding import as_grain


def linear(
    x: Tensor,
    adapters: Tensor | None,
    matrix: Matrix,
    slot: int,
    dtype: torch.dtype,
    limit: float,
    factor: Tensor | float = 1.0,
) -> Tensor:
    """x [rows, ..., inputs] through matrix `slot` of the stack, times `factor`. A float64 result is an exact sum."""
    weights = weights_of(matrix, slot).float()
    scale = 1.0 if matrix.scale is None else matrix.scale
    if dtype == torch.float64:
        total = x.new_zeros(*x.shape[:-1], matrix.outputs, dtype=torch.float64)
        for start in range(0, matrix.inputs, matrix.grain):
            grain = slice(start, start + matrix.grain)
            y = x[..., grain] @ weights[:, grain].T
            y = _add_lora(y, x, adapters, matrix, slot, grain)
            total = total + as_grain(y * scale * factor, dtype, limit)
        return total

    y = _add_lora(x @ weights.T, x, adapters, matrix, slot, slice(None))
    y = y * scale + (0 if matrix.bias is None else matrix.bias)
    if matrix.activation:
        y = activate(y, matrix.activation)
    return y * factor


def storage_dtype(format: str) -> torch.dtype:
    """How the reference stores a format other than fp8. Integer formats are rounded, and then kept as float32."""
    dtype: torch.dtype = torch.float32 if "int" in format else getattr(torch, format)
    return dtype


def weights_of(matrix: Matrix, slot: int) -> Tensor | Fp8Rows:
    """A view [outputs, inputs] of one matrix of the stack."""
    if fp8_block(matrix.format):
        return planes_of(matrix)[slot]
    shape = (matrix.outputs, matrix.inputs)
    dtype = storage_dtype(matrix.format)
    if 0 in shape:
        return matrix.data.new_empty(shape, dtype=dtype)
    return matrix.data[slot].view(dtype).view(shape)


def _add_lora(y: Tensor, x: Tensor, adapters: Tensor | None, matrix: Matrix, slot: int, inputs: slice) -> Tensor:
    """Compute every adapter's term over `inputs` for every row, and add to each row that of its own adapter."""
    for adapter_id, lora in enumerate(matrix.loras, 1):
        if lora is None:
            continue
        assert adapters is not None
        lora_a = weights_of(lora.lora_a, slot % len(lora.lora_a.data)).float()
        lora_b = weights_of(lora.lora_b, slot % len(lora.lora_b.data)).float()
        uses_adapter = (adapters[: len(y)] == adapter_id).view(-1, *[1] * (y.ndim - 1))
        term = x[..., inputs] @ lora_a[:, inputs].T @ lora_b.T
        y = y + term.where(uses_adapter, 0)
    return y
