"""Shards are half-open ranges of whole units. They may be uneven or empty, so any rank count fits any model."""

from functools import lru_cache
from itertools import accumulate
from math import gcd

LARGEST_GRAIN, SMALLEST_GRAIN = 128, 16
LEAST_GRAINS = 4  # more would let more ranks share a narrow matrix, but exact mode pays for each

Parts = int | tuple[int, ...]
"""How many equal shares there are, or the weight of each."""


def share(units: int, parts: Parts, index: int) -> range:
    """The `index`th of `parts` consecutive shares of `units`. Earlier shares take the remainder."""
    if isinstance(parts, tuple):
        edges = [0, *accumulate(parts)]
        return range(*(-(-units * edge // edges[-1]) for edge in edges[index : index + 2]))
    each, extra = divmod(units, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))


@lru_cache
def shares(units: int, parts: Parts) -> tuple[range, ...]:
    """Every share of `units`. Each rank of a group asks for the same ones, so they are kept."""
    return tuple(share(units, parts, index) for index in range(len(parts) if isinstance(parts, tuple) else parts))


def scaled(units: range, width: int, offset: int = 0) -> range:
    """The columns of `units` that are `width` columns each."""
    return range(offset + units.start * width, offset + units.stop * width)


def grain_of(columns: int) -> int:
    """The width of the pieces in which a sum over `columns` is cut. It depends on the model, never on a layout."""
    grain = LARGEST_GRAIN
    while grain > SMALLEST_GRAIN and columns < LEAST_GRAINS * grain:
        grain //= 2
    return grain


def grains_in(columns: int) -> int:
    return -(-columns // grain_of(columns))


def column_share(columns: int, parts: Parts, index: int) -> range:
    """A share of `columns` whose edges fall on grains."""
    whole = scaled(share(grains_in(columns), parts, index), grain_of(columns))
    return range(min(whole.start, columns), min(whole.stop, columns))


def quantization_block(grain: int) -> int:
    """Columns that share one scale. It divides the grain, so no shard edge cuts a block."""
    return gcd(grain, 32)


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]
