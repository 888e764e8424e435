"""Where a value lies, and which ranks talk. Ranks are counted within one pipeline part."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Which rows of a value a rank holds, and whether they are partial sums.

    Ranks form aligned blocks of `span`, and each holds the rows whose home is in its block. What it holds is one
    addend: the value is the sum over its aligned block of `addends` ranks, so 1 means complete. `addends` divides
    `span`, and the `span / addends` such blocks are replicas of one another.
    """

    span: int
    addends: int = 1

    def __post_init__(self) -> None:
        assert self.span % self.addends == 0, self


@dataclass(frozen=True)
class Group:
    """Ranks that exchange: `size` of them, `stride` apart, within an aligned block of `size * stride`."""

    size: int
    stride: int = 1

    @property
    def extent(self) -> int:
        """The size of the aligned block in which a group lies."""
        return self.size * self.stride

    def of(self, rank: int) -> range:
        """The members of the group that holds `rank`."""
        extent = self.extent
        first = rank - rank % extent + rank % self.stride
        return range(first, first + extent, self.stride)

    def index(self, rank: int) -> int:
        """The place of `rank` among its group's members."""
        return rank // self.stride % self.size


def ranks_in_replica(group: Group, rank: int, parts: Iterable[int], part_size: int) -> tuple[int, ...]:
    """The members of `rank`'s group in each of these pipeline parts, counted within the replica."""
    ranks: list[int] = []
    for part in parts:
        ranks += [part * part_size + member for member in group.of(rank)]
    return tuple(ranks)
