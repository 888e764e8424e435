"""Rounding in plain PyTorch: of a grain to exact mode's grid, and of rows to fp8 or fp4.

A block of fp8 or fp4 is its codes, then one byte for its scale's exponent.
"""

import math

import torch
from torch import Tensor

from seamline.kernels.interface import GRID
from seamline.kernels.operands import ROUNDING_BLOCK

LARGEST = {"fp8": 448.0, "fp4": 6.0}
EXPONENT_BIAS = 127
NAN_EXPONENT = 255


def as_grain(x: Tensor, dtype: torch.dtype, limit: float) -> Tensor:
    """Float32 as one grain of a sum in `dtype`. For float64 it is rounded to the grid, and NaN beyond `limit`."""
    if dtype != torch.float64:
        return x
    on_grid = (x.double() / GRID).round() * GRID
    return on_grid.where(x.abs() <= limit, torch.nan)


def quantize(x: Tensor, format: str) -> Tensor:
    """float32 [rows, width] -> uint8 [rows, bytes]."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % ROUNDING_BLOCK))
    blocks = padded.unflatten(1, (-1, ROUNDING_BLOCK))
    finite = blocks.isfinite().all(-1, keepdim=True)
    blocks = blocks.where(finite, 0.0)

    largest = blocks.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    fraction, power = largest.frexp()
    format_fraction, format_power = math.frexp(LARGEST[format])
    exponent = (power - format_power + (fraction > format_fraction)).clamp_min(1 - EXPONENT_BIAS)

    scaled = blocks * _two_to(-exponent)
    codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8) if format == "fp8" else _encode_fp4(scaled)
    exponent_byte = (exponent + EXPONENT_BIAS).where(finite, NAN_EXPONENT).byte()
    return torch.cat([codes, exponent_byte], -1).flatten(1)


def dequantize(data: Tensor, format: str, width: int) -> Tensor:
    """uint8 [rows, bytes] -> float32 [rows, width]."""
    blocks = data.unflatten(1, (math.ceil(width / ROUNDING_BLOCK), -1))
    codes = blocks[..., :-1]
    exponent = blocks[..., -1:].int()
    values = codes.view(torch.float8_e4m3fn).float() if format == "fp8" else _decode_fp4(codes)
    scale = _two_to(exponent - EXPONENT_BIAS).where(exponent != NAN_EXPONENT, torch.nan)
    return torch.mul(values, scale).flatten(1)[:, :width]


def _encode_fp4(x: Tensor) -> Tensor:
    """Two codes a byte. fp4 counts in halves up to 2, in ones up to 4, and then in twos."""
    size = x.abs()
    in_halves = (2 * size).round()
    in_ones = size.round() + 2
    in_twos = (size / 2).round() + 4
    nibbles = in_halves.minimum(in_ones).minimum(in_twos) + 8 * x.signbit()
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).byte()


def _decode_fp4(codes: Tensor) -> Tensor:
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(2).float()
    unsigned = nibbles % 8
    size = (unsigned / 2).maximum(unsigned - 2).maximum(2 * unsigned - 8)
    return size.where(nibbles < 8, -size)


def _two_to(exponent: Tensor) -> Tensor:
    """Exact on any device, which `exp2` need not be."""
    return (exponent + EXPONENT_BIAS).bitwise_left_shift(23).view(torch.float32)
