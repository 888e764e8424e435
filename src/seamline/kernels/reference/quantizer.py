"""Rounds floats to a quantised format in the plainest way: each block's largest weight gets the largest code."""

import torch
from torch import Tensor

from seamline.kernels.formats import Format
from seamline.kernels.quantized_rows import QuantizedRows, code_values, nearest_codes, storage_dtype

LARGEST_FP8 = 448.0
LARGEST_INT8 = 127
TINY = torch.finfo(torch.float32).tiny


def quantize(weights: Tensor, format: Format) -> QuantizedRows:
    """[rows, inputs]. The format has only scales: floats, or int8 under a second level of floats."""
    weights = weights.float()
    inputs = weights.shape[1]
    every_code = torch.arange(1 << format.bits, device=weights.device)
    largest_value = code_values(format, every_code).max() if format.is_integer else LARGEST_FP8
    scales = (_largest_of_each(weights, format.block) / largest_value).clamp_min(TINY)

    outermost_dtype = storage_dtype(format.scales[-1].dtype)
    if len(format.scales) == 1:
        planes: tuple[Tensor, ...] = (scales.to(outermost_dtype),)
        scales = planes[0].float()
    else:
        blocks_per_outer = format.scales[1].block // format.block
        outer = (_largest_of_each(scales, blocks_per_outer) / LARGEST_INT8).clamp_min(TINY).to(outermost_dtype)
        units = _repeated(outer.float(), blocks_per_outer, scales.shape[1])
        inner = (scales / units).ceil().clamp_max(LARGEST_INT8).to(torch.int8)
        planes = (inner, outer)
        scales = inner * units
    return QuantizedRows(format, nearest_codes(format, weights / _repeated(scales, format.block, inputs)), planes)


def _largest_of_each(values: Tensor, block: int) -> Tensor:
    rows, columns = values.shape
    padded = torch.nn.functional.pad(values, (0, -columns % block))
    return padded.reshape(rows, padded.shape[1] // block, block).abs().amax(-1)


def _repeated(values: Tensor, times: int, columns: int) -> Tensor:
    return values.repeat_interleave(min(times, columns), -1)[:, :columns]
