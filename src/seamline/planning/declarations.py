"""What stages say about themselves. A declaration states facts; it never tells a neighbour what to do."""

from dataclasses import dataclass, field
from enum import Enum

from seamline.planning.placement import Group, Placement

ITEM_BYTES = {"uint8": 1, "bfloat16": 2, "int32": 4, "float32": 4, "float64": 8}


class Collective(Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    SEND = "send"  # to the same rank of the next pipeline part


@dataclass(frozen=True)
class Wire:
    """One row of a value, as it travels."""

    width: int
    dtype: str = "float32"

    @property
    def bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Exchange:
    """A collective inside a branch, such as CP's keys and values or an expert dispatch."""

    name: str
    collective: Collective
    group: Group
    wire: Wire
    widths: tuple[int, ...] = ()  # if they vary, rank r sends widths[r % len(widths)] columns, and `wire` is the widest
    nominal: bool = False  # the true width depends on a backend's packing


@dataclass(frozen=True)
class Prologue:
    """Row-local work before the input moves. Branches of a stage that name an equal prologue share its result."""

    name: str
    wire: Wire


@dataclass(frozen=True)
class Passed:
    """A complete value that a branch makes for later ones, such as sparse indices. It lies on the rows it took."""

    name: str
    wire: Wire


@dataclass(frozen=True)
class Branch:
    """One term of a stage's output."""

    name: str
    takes: int | None  # the span of the complete rows that it reads; None if it reads only the step descriptor
    leaves: Placement
    wire: Wire  # of what it leaves
    grains: int = 0  # how many grains it adds into one row, over all its ranks
    ordered: bool = False  # it takes and leaves its rows in token order
    unfinalized: bool = False  # it leaves each chosen expert's output apart
    prologue: Prologue | None = None
    exchanges: tuple[Exchange, ...] = ()  # in the order in which it runs them
    fetch: Exchange | None = None  # weights that it needs from other ranks; a row is one expert
    joins_after: int = 0  # its output joins that of the stage so many further on
    gives: Passed | None = None
    needs: Passed | None = None  # from the latest branch that gave it

    @property
    def spans(self) -> dict[str, int]:
        """Of the values that outlive it, by name."""
        return {self.name: self.leaves.span} | ({self.gives.name: self.takes} if self.gives and self.takes else {})


@dataclass(frozen=True)
class Declaration:
    """One stage: it reads the residual, computes its branches, and updates the residual with their sum.

    The first stage has no residual to read, and its update begins one. The last `selects`: it reads only the rows
    that need logits, and its output goes to the sampler. Stages that differ only in name and layer compare equal.
    """

    name: str = field(compare=False)
    layer: int = field(compare=False)  # the head counts as one past the last layer
    reads: Wire | None
    branches: tuple[Branch, ...]
    plain_read: bool = True  # an RMS norm, which a fusion can take over
    plain_update: bool = True  # a scaled add, likewise
    selects: bool = False
    residual: Wire | None = None  # by default as wide as what it reads; streams and snapshots make it wider
    tapped: int = 0  # how many of the residual's first columns are the model's hidden state
