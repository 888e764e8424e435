"""Small integers that share a word of a stored tensor, and how to unpack them into a byte each."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, lcm
from typing import TYPE_CHECKING

from seamline.planning.shards import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

OUTPUTS, INPUTS = 0, 1  # the axes of a matrix

_INTERLEAVED_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where AWQ puts each of a word's eight numbers


@dataclass(frozen=True)
class Packing:
    """The words along one axis are a stream of bits, lowest first. A number may lie across two words."""

    bits: int
    word_bits: int = 32
    axis: int = INPUTS
    interleaved: bool = False  # as AWQ orders nibbles along the outputs
    offset: int = 0  # is added to each number, which wraps around
    carries: bool = False  # a number that wraps around adds one to the next in its word

    def count_words(self, numbers: int) -> int:
        return ceil_div(numbers * self.bits, self.word_bits)

    def count_numbers(self, words: int) -> int:
        return words * self.word_bits // self.bits

    def words_of(self, numbers: range) -> range:
        """The words that hold these numbers, from one that begins with a number."""
        period = lcm(self.bits, self.word_bits) // self.bits
        return range(self.count_words(numbers.start // period * period), self.count_words(numbers.stop))

    def unpack(self, words: Tensor, numbers: range) -> Tensor:
        """From a matrix with `words_of(numbers)` along the axis, to uint8 with just those numbers along it."""
        if self.carries:
            words = words + _repeated(self.offset, self.bits, self.word_bits)
        if self.interleaved:
            unpacked = _unpack_interleaved(words)
        elif self.axis == INPUTS:
            unpacked = _unpack_rows(words, self.bits)
        else:
            unpacked = _unpack_rows(words.T, self.bits).T
        if self.offset and not self.carries:
            unpacked = (unpacked + self.offset) & _ones(self.bits)
        first = self.count_numbers(self.words_of(numbers).start)
        return unpacked.narrow(self.axis, numbers.start - first, len(numbers))


def _unpack_rows(words: Tensor, bits: int) -> Tensor:
    """The fewest bytes that hold whole numbers are widened to an integer with a byte for each number.

    The upper half of the numbers then moves to the upper half of the integer, and so on within each half.
    """
    import torch

    stream = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return stream
    count = 8 // gcd(bits, 8)
    lanes = _widened(stream, count * bits // 8, count)
    half = count // 2
    while half:
        lower = _repeated(_ones(half * bits), 16 * half, 8 * count)
        upper = lanes << half * (8 - bits)
        upper &= lower << 8 * half
        lanes &= lower
        lanes |= upper
        half //= 2
    return lanes.view(torch.uint8)


def _widened(stream: Tensor, from_bytes: int, to_bytes: int) -> Tensor:
    """Each `from_bytes` of a row as one integer of `to_bytes`."""
    import torch
    from torch.nn.functional import pad

    dtype = getattr(torch, f"int{8 * to_bytes}")
    if from_bytes == 1:
        return stream.to(dtype)
    groups = pad(stream, (0, -stream.shape[1] % from_bytes)).unflatten(1, (-1, from_bytes))
    return pad(groups, (0, to_bytes - from_bytes)).flatten(1).view(dtype)


def _unpack_interleaved(words: Tensor) -> Tensor:
    """From int32 [outputs / 8, inputs]."""
    import torch

    words = words.contiguous()
    numbers = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8, device=words.device)
    for index, nibble in enumerate(_INTERLEAVED_NIBBLES):
        numbers[:, index] = words >> 4 * nibble
    numbers &= 0xF
    return numbers.flatten(0, 1)


def _ones(bits: int) -> int:
    return (1 << bits) - 1


def _repeated(pattern: int, period_bits: int, total_bits: int) -> int:
    return sum(pattern << shift for shift in range(0, total_bits, period_bits))
