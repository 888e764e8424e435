"""Shards are half-open ranges of whole units. They may be uneven or empty, so any rank count fits any model."""

from collections.abc import Sequence
from functools import lru_cache

LARGEST_GRAIN = 128
SMALLEST_GRAIN = 16
MIN_GRAINS = 4  # more would let more ranks share a narrow matrix, but exact mode pays for each

Parts = int | tuple[int, ...]
"""How many equal shares there are, or the weight of each."""


def parts_from_weights(weights: Sequence[int]) -> Parts:
    """Equal weights become a count, so that they give the same shards as no weights at all."""
    return tuple(weights) if len(set(weights)) > 1 else len(weights)


def num_parts(parts: Parts) -> int:
    return len(parts) if isinstance(parts, tuple) else parts


def share(units: int, parts: Parts, index: int) -> range:
    """The `index`th of `parts` consecutive shares of `units`. Earlier shares take the remainder."""
    if isinstance(parts, tuple):
        total_weight = sum(parts)
        weight_before = sum(parts[:index])
        start = ceil_div(units * weight_before, total_weight)
        stop = ceil_div(units * (weight_before + parts[index]), total_weight)
        return range(start, stop)
    size, remainder = divmod(units, parts)
    start = index * size + min(index, remainder)
    if index < remainder:
        size += 1
    return range(start, start + size)


@lru_cache
def shares(units: int, parts: Parts) -> tuple[range, ...]:
    """Every share of `units`. Each rank of a group asks for the same ones, so they are cached."""
    return tuple(share(units, parts, index) for index in range(num_parts(parts)))


def scaled(units: range, width: int, offset: int = 0) -> range:
    """The columns of `units` that are `width` columns each."""
    return range(offset + units.start * width, offset + units.stop * width)


def grain_of(columns: int) -> int:
    """The width of the pieces in which a sum over `columns` is cut. It depends on the model, never on a layout."""
    grain = LARGEST_GRAIN
    while grain > SMALLEST_GRAIN and columns < MIN_GRAINS * grain:
        grain //= 2
    return grain


def grains_in(columns: int) -> int:
    return ceil_div(columns, grain_of(columns))


def column_share(columns: int, parts: Parts, index: int) -> range:
    """A share of `columns` whose edges fall on grains. The last grain may be short."""
    grains = share(grains_in(columns), parts, index)
    padded = scaled(grains, grain_of(columns))
    return range(min(padded.start, columns), min(padded.stop, columns))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
