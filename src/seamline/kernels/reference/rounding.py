"""Rounding rows to fp8 or fp4 in plain PyTorch. A block is its codes, then one byte for its scale's exponent."""

import math

import torch
from torch import Tensor

from seamline.kernels.operands import ROUNDING_BLOCK

LARGEST = {"fp8": 448.0, "fp4": 6.0}
EXPONENT_BIAS, NAN_EXPONENT = 127, 255


def quantize(x: Tensor, format: str) -> Tensor:
    """float32 [rows, width] -> uint8 [rows, bytes]."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % ROUNDING_BLOCK)).unflatten(1, (-1, ROUNDING_BLOCK))
    finite = blocks.isfinite().all(-1, keepdim=True)
    blocks = blocks.where(finite, 0.0)
    fraction, power = blocks.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny).frexp()
    top_fraction, top_power = math.frexp(LARGEST[format])
    exponent = (power - top_power + (fraction > top_fraction)).clamp_min(1 - EXPONENT_BIAS)
    scaled = blocks * _two_to(-exponent)
    if format == "fp8":
        codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        size = scaled.abs()  # fp4 counts in halves up to 2, in ones up to 4, and then in twos
        nibbles = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4) + 8 * scaled.signbit()
        codes = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).byte()
    return torch.cat([codes, (exponent + EXPONENT_BIAS).where(finite, NAN_EXPONENT).byte()], -1).flatten(1)


def dequantize(data: Tensor, format: str, width: int) -> Tensor:
    """uint8 [rows, bytes] -> float32 [rows, width]."""
    blocks = data.unflatten(1, (-(-width // ROUNDING_BLOCK), -1))
    codes, exponent = blocks[..., :-1], blocks[..., -1:].int()
    if format == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(2).float()
        steps = nibbles % 8
        size = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)
        values = size.where(nibbles < 8, -size)
    scale = _two_to(exponent - EXPONENT_BIAS).where(exponent != NAN_EXPONENT, torch.nan)
    return torch.mul(values, scale).flatten(1)[:, :width]


def _two_to(exponent: Tensor) -> Tensor:
    """Exact on any device, which `exp2` need not be."""
    return (exponent + EXPONENT_BIAS).bitwise_left_shift(23).view(torch.float32)
