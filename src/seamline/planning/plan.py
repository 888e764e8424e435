"""A plan: for each kind of batch, the instructions that every rank runs. It is plain, immutable data.

Instructions name the values that they work on. A rank holds one value for each name, and an instruction works in place
unless it has a `result`. An output is owed from its `Compute` until an `Add` or an `Update` consumes it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from seamline.planning.declarations import Collective, Declaration, Exchange, Wire
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group

RESIDUAL = "residual"
INPUT = "input"
FETCHED = "fetched"


@dataclass(frozen=True)
class Keep:
    """Keep the rows of this rank's block of `span` ranks. Nothing is sent."""

    value: str
    span: int
    result: str


@dataclass(frozen=True)
class Communicate:
    """An all-reduce; a reduce-scatter of the group's rows to their homes; or an all-gather in rank order."""

    collective: Collective
    value: str
    group: Group
    wire: Wire
    result: str
    reason: str

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.result, self.collective, self.group, self.wire)


@dataclass(frozen=True)
class Finalize:
    """Sum each row's chosen experts, and with them consume `plus`, a value of equal placement."""

    value: str
    plus: str | None = None


@dataclass(frozen=True)
class Add:
    """Consume `value` by adding it to the same rows of `into`, which may hold more rows."""

    value: str
    into: str


@dataclass(frozen=True)
class Update:
    """Consume the complete `value` into the residual, by the previous stage's rule."""

    value: str


@dataclass(frozen=True)
class Handover:
    """A pipeline cut: `values` go to the same rank of the next part, which runs the instructions that follow."""

    values: tuple[tuple[str, Wire], ...]

    @property
    def exchanges(self) -> tuple[Exchange, ...]:
        return tuple(Exchange(name, Collective.SEND, Group(1), wire) for name, wire in self.values)


@dataclass(frozen=True)
class Select:
    """Keep only the residual's rows that need logits. The instructions that follow run once for each chunk of them."""


@dataclass(frozen=True)
class Read:
    """Read INPUT from the residual, by this stage's rule."""


@dataclass(frozen=True)
class RunPrologue:
    """Run a branch's prologue on the stage's input, before that moves."""

    branch: int
    value: str
    result: str


@dataclass(frozen=True)
class Reorder:
    """Permute a DP group's rows from home order to token order, or back."""

    value: str
    to_tokens: bool
    result: str


@dataclass(frozen=True)
class Fetch:
    """Start gathering FETCHED for a branch of the stage `ahead` stages on. That branch's `Compute` waits for it."""

    ahead: int
    branch: int
    exchange: Exchange


@dataclass(frozen=True)
class Compute:
    """Run a branch, with the exchanges that it declares."""

    branch: int
    value: str | None
    result: str


PlainInstruction = (
    Keep | Communicate | Finalize | Add | Update | Handover | Select | Read | RunPrologue | Reorder | Fetch | Compute
)


@dataclass(frozen=True)
class Fusion:
    """Instructions that one kernel may replace, with the same placements before and after. If it declines, they run."""

    instructions: tuple[PlainInstruction, ...]


Instruction = PlainInstruction | Fusion


@dataclass(frozen=True)
class StagePlan:
    """The boundary before a stage, then its branches. At the end only the residual and owed outputs stay alive."""

    declaration: Declaration
    instructions: tuple[Instruction, ...]

    def plain_instructions(self) -> Iterator[PlainInstruction]:
        """Its instructions, with each fusion replaced by those that it stands for."""
        for instruction in self.instructions:
            if isinstance(instruction, Fusion):
                yield from instruction.instructions
            else:
                yield instruction

    def exchanges(self, instruction: PlainInstruction) -> tuple[Exchange, ...]:
        """The collectives that one of its instructions starts."""
        match instruction:
            case Communicate() | Fetch():
                return (instruction.exchange,)
            case Compute():
                return self.declaration.branches[instruction.branch].exchanges
            case Handover():
                return instruction.exchanges
        return ()

    @property
    def num_cuts(self) -> int:
        """The pipeline cuts before the stage. There are several where a part has no layers."""
        return len([instruction for instruction in self.instructions if isinstance(instruction, Handover)])


@dataclass(frozen=True)
class Plan:
    layout: Layout
    numerics: Numerics
    stages: Mapping[BatchKind, tuple[StagePlan, ...]]

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """The pipeline part that computes each stage."""
        return tuple(accumulate(stage.num_cuts for stage in self.stages[BatchKind.WHOLE]))

    @cached_property
    def layers(self) -> int:
        """How many layers the model has. The head counts as the layer with this number."""
        return self.stages[BatchKind.WHOLE][-1].declaration.layer

    def running(self, layers: tuple[int, int] | None) -> range:
        """The layers of a whole step, or of one run of a split prefill. The last run takes the head along."""
        first, stop = layers or (0, self.layers)
        if stop >= self.layers:
            stop += 1
        return range(first, stop)

    @property
    def grains(self) -> int:
        """The most grains that any one update adds into a row. It depends on the model alone."""
        grains_by_update: Counter[int] = Counter()
        for index, stage in enumerate(self.stages[BatchKind.WHOLE]):
            for branch in stage.declaration.branches:
                grains_by_update[index + branch.joins_after] += branch.grains
        return max(grains_by_update.values())

    def instructions_by_part(self, batch: BatchKind) -> Iterator[tuple[int, StagePlan, PlainInstruction]]:
        """Each instruction with the pipeline part that runs it. A handover is listed under the part that sends."""
        part = 0
        for stage in self.stages[batch]:
            for instruction in stage.plain_instructions():
                yield part, stage, instruction
                if isinstance(instruction, Handover):
                    part += 1
