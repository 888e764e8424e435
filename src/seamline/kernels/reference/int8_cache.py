"""Rounds keys and values to the entries of an int8 cache, and reads them back, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from seamline.kernels.int8_cache import BLOCK, LARGEST_CODE, MIN_STEP, SCALE_BYTES, Int8Entry


def to_entries(x: Tensor, entry: Int8Entry) -> Tensor:
    """From float32 [..., key and value] to uint8 [..., entry.bytes]. A block that is not finite will read as NaN."""
    codes, scales = [], []
    for part in entry.stored_parts:
        rotated = hadamard(x[..., part.codes_at : part.codes_at + part.width], part.rotation)
        blocks = pad(rotated, (0, -part.width % BLOCK)).unflatten(-1, (part.blocks, BLOCK))
        steps = (blocks.abs().amax(-1) * (1 / LARGEST_CODE)).clamp_min(MIN_STEP)
        rounded = (blocks / steps[..., None]).nan_to_num(0).round()
        codes.append(rounded.flatten(-2)[..., : part.width].to(torch.int8))
        scales.append(steps / part.rotation)
    code_bytes = pad(torch.cat(codes, -1), (0, entry.key.scales_at - x.shape[-1])).view(torch.uint8)
    return torch.cat([code_bytes, torch.cat(scales, -1).view(torch.uint8)], -1)


def from_entries(entries: Tensor, entry: Int8Entry) -> Tensor:
    """The inverse of `to_entries`, but for the rounding."""
    parts = []
    for part in entry.stored_parts:
        codes = entries[..., part.codes_at : part.codes_at + part.width].view(torch.int8)
        scales = entries[..., part.scales_at : part.scales_at + part.blocks * SCALE_BYTES].view(torch.float32)
        rotated = codes * scales.repeat_interleave(BLOCK, -1)[..., : part.width]
        parts.append(hadamard(rotated, part.rotation))
    return torch.cat(parts, -1)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Each run of `size` columns times the Hadamard matrix of ones and minus ones. Twice, that gives `size * x`."""
    distance = 1
    while distance < size:
        first, second = x.unflatten(-1, (x.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
        distance *= 2
    return x
