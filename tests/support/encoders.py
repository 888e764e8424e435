"""Writes one tensor in each scheme, slowly and plainly. Scales vary widely, so that a neighbour's would show.

An encoder takes [..., outputs, inputs] and a generator. It gives the stored tensors by suffix and the dequantised
weights, or None if its packing cannot hold that shape.
"""

from dataclasses import dataclass

import numpy as np
import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Fp8:
    tile: tuple[int | None, int | None]  # None is the whole side
    suffix: str = "_scale_inv"
    dtype: torch.dtype = torch.float32
    squeezed: bool = False
    static: bool = False  # activations have scales too

    def __call__(self, weights, generator):
        """Some codes are subnormal."""
        shape = weights.shape[-2:]
        sides = [side or size for side, size in zip(self.tile, shape, strict=True)]
        grid = (*weights.shape[:-2], *(-(-size // side) for size, side in zip(shape, sides, strict=True)))
        scales = weights.abs().max() / 220 * 16 ** torch.rand(grid, generator=generator)
        stored, scales = _stored_as(scales, self.dtype)
        each = scales.repeat_interleave(sides[0], -2).repeat_interleave(sides[1], -1)[..., : shape[0], : shape[1]]
        codes = (weights / each).to(torch.float8_e4m3fn)
        tensors = {"": codes, self.suffix: stored.squeeze((-2, -1)) if self.squeezed else stored}
        return tensors | ({".input_scale": torch.tensor(0.1)} if self.static else {}), codes.float() * each


@dataclass(frozen=True)
class Fp4:
    suffixes: tuple[str, ...]  # of the codes, the scales and, for NVFP4, the global scale
    codes_dtype: torch.dtype = torch.uint8

    def __call__(self, weights, generator):
        codes_suffix, scales_suffix, *global_suffix = self.suffixes
        block = 16 if global_suffix else 32
        if weights.shape[-1] % block:
            return None
        blocks = weights.unflatten(-1, (-1, block))
        scales = blocks.abs().amax(-1) / 8 * 2 ** torch.rand(blocks.shape[:-1], generator=generator)
        tensors = {}
        if global_suffix:
            largest = scales.amax((-2, -1), keepdim=True) / 448
            tensors[scales_suffix] = (scales / largest).to(torch.float8_e4m3fn)
            divides = global_suffix == ["_global_scale"]
            factor = 1 / largest if divides else largest
            scales = tensors[scales_suffix].float() / factor if divides else tensors[scales_suffix].float() * factor
            tensors[global_suffix[0]] = factor.squeeze(-1) if divides else factor.squeeze((-2, -1))
            tensors[".input_global_scale" if divides else ".input_scale"] = torch.tensor(0.1)
        else:
            tensors[scales_suffix], scales = _stored_as(scales, torch.uint8)
        codes = ((blocks / scales[..., None])[..., None] - E2M1).abs().argmin(-1)
        in_bytes = packed(codes, 4, torch.uint8).view(self.codes_dtype)
        tensors[codes_suffix] = in_bytes if codes_suffix == "_blocks" else in_bytes.flatten(-2)
        return tensors, (E2M1[codes] * scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class Integers:
    bits: int
    group: int | None
    symmetric: bool = False
    reorders: bool = False
    dtype: torch.dtype = torch.float16

    def __call__(self, weights, generator):
        *outer, inputs = weights.shape
        group_of = torch.arange(inputs) // (self.group or inputs)
        if self.reorders:
            group_of = group_of[torch.randperm(inputs, generator=generator)]
        grid = (*outer, int(group_of.max()) + 1)
        middle = 1 << (self.bits - 1)
        scales = (weights.std() * 1.5 / middle * 3 ** torch.rand(grid, generator=generator)).to(self.dtype)
        zeros = torch.full(grid, middle)
        if not self.symmetric:  # a few lie anywhere, even at 0, where GPTQ's wrap around
            anywhere = torch.randint(2 * middle, grid, generator=generator)
            nearby = zeros + torch.randint(-1, 2, grid, generator=generator)
            zeros = anywhere.where(torch.rand(grid, generator=generator) < 0.2, nearby)
        scale_of, zero_of = scales.float()[..., group_of], zeros[..., group_of]
        codes = ((weights / scale_of).round() + zero_of).clamp(0, 2 * middle - 1).long()
        tensors = self.stored(codes, scales, zeros, group_of.int())
        return tensors and (tensors, (codes - zero_of) * scale_of)


@dataclass(frozen=True)
class Awq(Integers):
    def stored(self, codes, scales, zeros, group_of):
        if codes.ndim != 2 or len(codes) % 8:
            return None
        qweight, qzeros = (
            packed(each.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4) for each in (codes, zeros)
        )
        return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales.T}


@dataclass(frozen=True)
class Gptq(Integers):
    less_one: str | None = "each"  # from each zero point, or from each "word" of them
    has_index: bool = True

    def stored(self, codes, scales, zeros, group_of):
        if codes.ndim != 2 or any(side * self.bits % 32 for side in codes.shape):
            return None
        qzeros = packed((zeros.T - int(self.less_one == "each")) % (1 << self.bits), self.bits)
        if self.less_one == "word":
            qzeros -= packed(torch.ones_like(zeros.T), self.bits)
        tensors = {".qweight": packed(codes, self.bits).T, ".qzeros": qzeros, ".scales": scales.T}
        return tensors | ({".g_idx": group_of} if self.has_index else {})


@dataclass(frozen=True)
class Compressed(Integers):
    packs: tuple[str, ...] = ("codes", "zeros")

    def stored(self, codes, scales, zeros, group_of):
        if codes.shape[-1] * self.bits % 32 or (self.reorders and codes.ndim != 2):
            return None
        middle = 1 << (self.bits - 1)
        tensors = {"_scale": scales}
        if "codes" in self.packs:
            tensors |= {"_packed": packed(codes, self.bits), ".weight_shape": torch.tensor(codes.shape)}
        else:
            tensors[""] = (codes - middle).char()
        if not self.symmetric:
            tensors["_zero_point"] = (
                packed(zeros.mT, self.bits).mT if "zeros" in self.packs else (zeros - middle).char()
            )
        return tensors | ({"_g_idx": group_of} if self.reorders else {})


def packed(numbers, bits, dtype=torch.int32):
    """The last axis as a stream of bits, lowest first, padded to whole words."""
    stream = ((numbers[..., None] >> torch.arange(bits)) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % (8 * dtype.itemsize)))
    in_bytes = torch.from_numpy(np.packbits(stream.numpy(), axis=-1, bitorder="little"))
    return in_bytes.flatten().view(dtype).view(*numbers.shape[:-1], -1)


def _stored_as(scales, dtype):
    """What is stored, and the float32 that it stands for."""
    if dtype.itemsize > 1:
        return scales.to(dtype), scales.to(dtype).float()
    exponents = scales.log2().ceil()
    return (exponents + 127).byte().view(dtype), exponents.exp2()
