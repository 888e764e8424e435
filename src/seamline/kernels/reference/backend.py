"""Weights and pages as plain tensors, on any of PyTorch's devices."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from seamline.kernels.backend import Backend
from seamline.kernels.definitions import Kernels
from seamline.kernels.fp8 import Fp8Rows, fp8_block, pack_planes
from seamline.kernels.operands import PAGE_TOKENS, Pages
from seamline.kernels.program import OneByOne, Op, Program
from seamline.kernels.reference.linear import storage_dtype
from seamline.kernels.reference.sampling import start_sampling
from seamline.kernels.sampling import SampleRequest, SampleResult
from seamline.planning.shards import quantization_block


class ReferenceBackend(Backend):
    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    def pack(
        self, weights: Iterable[Tensor | Fp8Rows], shape: tuple[int, int, int], format: str, grain: int, gated: bool
    ) -> Tensor:
        block = fp8_block(format)
        if block:
            return pack_planes(weights, shape, block, self.device)
        stack, outputs, inputs = shape
        dtype = storage_dtype(format)
        data = torch.empty(stack * outputs * inputs * dtype.itemsize, dtype=torch.uint8, device=self.device)
        rows = data.view(dtype).view(stack * outputs, inputs)
        filled = 0
        for piece in weights:
            assert isinstance(piece, Tensor)
            rows[filled : filled + len(piece)] = _fake_quantize(piece, format, grain) if "int" in format else piece
            filled += len(piece)
        return data.view(stack, outputs * inputs * dtype.itemsize)

    def pages(self, count: int, heads: int, key_width: int, value_width: int, in_keys: bool, dtype: str) -> Pages:
        width = key_width if in_keys else key_width + value_width
        data = torch.empty(count, PAGE_TOKENS, heads, width, dtype=getattr(torch, dtype), device=self.device)
        return Pages(data, heads, key_width, value_width, in_keys)

    def kernels(self, ops: list[Op], limit: float) -> Kernels:
        return Kernels(ops, limit)

    def program(self, ops: Sequence[Op]) -> Program:
        return OneByOne(ops)

    def start_sampling(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Callable[[], list[SampleResult]]:
        return start_sampling(logits, requests)


def _fake_quantize(weights: Tensor, format: str, grain: int) -> Tensor:
    """The values that rounding each block to symmetric integers leaves. The reference keeps them as float32."""
    if not weights.numel():
        return weights
    inputs = weights.shape[1]
    block = quantization_block(grain)
    largest_code = 127 if format == "int8" else 7
    blocks = torch.nn.functional.pad(weights.float(), (0, -inputs % block)).unflatten(1, (-1, block))
    scales = (blocks.abs().amax(-1, keepdim=True) / largest_code).clamp_min(torch.finfo(torch.float32).tiny)
    return torch.mul((blocks / scales).round(), scales).flatten(1)[:, :inputs]
