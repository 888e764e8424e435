"""The format of `--kv-cache-dtype int8`. Each head of each token is rounded alone, so no batch can change its codes.

A few channels of a key are far larger than the rest, and would leave those only a few codes. So a key or a value is
first rotated by Hadamard matrices, which spread every channel over all. Each block of the result then has int8 codes
and a float32 scale. What the cache holds is `hadamard(codes * scale)`.
"""

from dataclasses import dataclass
from math import gcd

from seamline.planning.shards import ceil_div

BLOCK = 64  # components that share a scale. The last block may be short
MAX_ROTATION = 256
LARGEST_CODE = 127
MIN_STEP = 2.0**-100  # between two codes, so that a block of zeros divides by something
SCALE_BYTES = 4


@dataclass(frozen=True)
class Part:
    """The key or the value of one entry, which is one head of one token."""

    width: int
    rotation: int  # the side of its Hadamard matrices: a power of two that divides the width

    # Where the reference and Triton keep it, in bytes from the entry's start.
    codes_at: int
    scales_at: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.width, BLOCK)


@dataclass(frozen=True)
class Int8Entry:
    key: Part
    value: Part
    values_in_keys: bool

    @classmethod
    def of(cls, key_width: int, value_width: int, values_in_keys: bool) -> "Int8Entry":
        codes = key_width if values_in_keys else key_width + value_width
        scales_at = codes + -codes % SCALE_BYTES
        if values_in_keys:  # no rotation may mix the value with the rest of its key
            rotation = gcd(key_width, value_width, MAX_ROTATION)
            return cls(Part(key_width, rotation, 0, scales_at), Part(value_width, rotation, 0, scales_at), True)
        key = Part(key_width, gcd(key_width, MAX_ROTATION), 0, scales_at)
        value = Part(value_width, gcd(value_width, MAX_ROTATION), key_width, scales_at + key.blocks * SCALE_BYTES)
        return cls(key, value, False)

    @property
    def stored_parts(self) -> tuple[Part, ...]:
        return (self.key,) if self.values_in_keys else (self.key, self.value)

    @property
    def bytes(self) -> int:
        return self.key.scales_at + SCALE_BYTES * sum(part.blocks for part in self.stored_parts)
