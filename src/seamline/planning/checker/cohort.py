"""Runs one list of steps, symbolically, on all the ranks whose DP groups hold that kind of batch."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from seamline.planning import plan as steps
from seamline.planning.checker import holdings
from seamline.planning.checker.holdings import Flaw, Holdings, Ranks
from seamline.planning.declarations import Branch, Collective, Declaration, Exchange, Prologue, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.plan import INPUT, RESIDUAL, PlainStep, StagePlan


class Output(NamedTuple):
    stage: int
    branch: str
    addends: int


class Input(NamedTuple):
    prologue: Prologue | None


class Value(NamedTuple):
    """An input, or a sum of outputs that is still owed. All its terms lie on the same rows."""

    terms: dict[Output | Input, Holdings]
    wire: Wire
    owed: bool = False
    unfinalized: bool = False
    turns: int = 0  # how often the permutation from home order to token order has been applied

    @property
    def rows(self) -> Holdings:
        return next(iter(self.terms.values()))


class SharedExchange(NamedTuple):
    """An exchange that reaches beyond one DP group. What travels inside a branch is the branch's own affair."""

    stage: int
    exchange: Exchange
    value: Value | None


def worded(wire: Wire | None) -> str:
    return f"{wire.width} {wire.dtype}" if wire else "undeclared"


@dataclass
class Cohort:
    layout: Layout
    batch: Batch
    stages: Sequence[StagePlan]
    ranks: Ranks

    index: int = 0  # of the stage being run
    step: steps.Step | None = None
    part: int = 0
    updates: int = 0  # how many stages' outputs the residual holds
    selected: bool = False
    fetched: tuple[int, int] | None = None  # the stage and branch whose weights are held or on their way
    values: dict[str, Value] = field(default_factory=dict)
    passed: dict[tuple[str, Wire], int | None] = field(default_factory=dict)  # with the span of each
    computed: set[int] = field(default_factory=set)
    due: dict[int, list[Output]] = field(default_factory=dict)  # by the stage whose boundary must add them

    @property
    def stage(self) -> Declaration:
        return self.stages[self.index].declaration

    def run(self) -> Generator[SharedExchange | None, Sequence[Value], None]:
        """Yields at each exchange with other DP groups, to be told what all its members send; then yields None."""
        for index, stage in enumerate(self.stages):
            self.index = index
            for step in self._plain_steps(stage):
                self.step = step
                if isinstance(step, steps.Communicate):
                    yield from self._communicate(step, *stage.exchanges(step))
                    continue
                self._run_locally(step)
                for exchange in stage.exchanges(step):
                    if self._crosses(exchange):
                        yield SharedExchange(index, exchange, None)
            self.step = None
            self._leave_stage()
        self._exit()
        yield None

    def _crosses(self, exchange: Exchange) -> bool:
        size, stride = exchange.group.size, exchange.group.stride
        if self.ranks.width % (size * stride):
            raise Flaw(f"groups of {size} ranks, {stride} apart, do not tile {self.ranks.width} ranks")
        return size > 1 and self.layout.dp_group_ranks % (size * stride) > 0

    def _communicate(
        self, step: steps.Communicate, exchange: Exchange
    ) -> Generator[SharedExchange, Sequence[Value], None]:
        if step.collective in (Collective.ALL_TO_ALL, Collective.SEND):
            raise Flaw(f"a boundary has no {step.collective.value}")
        value = self._take(step.value)
        if step.wire != value.wire:
            raise Flaw(f"{step.value} is {worded(value.wire)} but travels as {worded(step.wire)}")
        offers = (yield SharedExchange(self.index, exchange, value)) if self._crosses(exchange) else (value,)
        terms = {}
        for term in value.terms:
            with self._about(term):
                sent = (offer.terms[term] for offer in offers)
                terms[term] = holdings.exchanged(self.ranks, step.collective, step.group, *sent)
        self._put(step.result, Value(terms, value.wire, value.owed))

    def _run_locally(self, step: PlainStep) -> None:
        match step:
            case steps.Compute():
                self._compute(step)
            case steps.Update():
                self._update(self._take(step.value))
            case steps.Read():
                self._expect_updated()
                if not self.stage.reads or self.selected != self.stage.selects:
                    raise Flaw("the rows that need logits are not selected" if self.stage.reads else "it reads nothing")
                rows = holdings.placed(self.ranks, self.layout.residual_span(self.batch), 1)
                self._put(INPUT, Value({Input(None): rows}, self.stage.reads))
            case steps.Keep():
                value = self._take(step.value)
                terms = {term: holdings.kept(self.ranks, held, step.span) for term, held in value.terms.items()}
                self._put(step.result, Value(terms, value.wire, value.owed))
            case steps.Add():
                self._put(step.into, self._sum(self._take(step.value), self._take(step.into)))
            case steps.Finalize():
                value = self._take(step.value, unfinalized=True, turns=None)._replace(unfinalized=False)
                if step.plus:
                    plus = self._take(step.plus, turns=value.turns)
                    holdings.expect_same_rows(plus.rows, value.rows)
                    value = self._sum(plus, value)
                self._put(step.value, value)
            case steps.RunPrologue():
                value, prologue = self._take(step.value, turns=None), self._branch(self.index, step.branch).prologue
                if not prologue or value.terms.keys() != {Input(None)}:
                    raise Flaw(f"{step.value} is not the stage's input" if prologue else "the branch has no prologue")
                self._put(step.result, Value({Input(prologue): value.rows}, prologue.wire, turns=value.turns))
            case steps.Reorder():
                value = self._take(step.value, turns=None)
                holdings.expect_rows(self.ranks, value.rows, self.layout.dp_group_ranks)
                turn = (1 if step.to_tokens else -1) if self.batch is Batch.CP_PREFILL else 0
                self._put(step.result, value._replace(turns=value.turns + turn))
            case steps.Fetch():
                if self.fetched:
                    raise Flaw(f"it overwrites {self._weights(*self.fetched)}, which are still needed")
                self.fetched = (self.index + step.ahead, step.branch)
                if step.exchange != self._branch(*self.fetched).fetch:
                    raise Flaw(f"it is not the fetch that is declared for {self._weights(*self.fetched)}")
            case steps.Handover():
                self._hand_over(step)
            case steps.Select():
                self._expect_updated()
                if self.selected or not self.stage.selects:
                    raise Flaw("it drops rows of the residual that are still needed")
                self.selected = True
            case steps.Communicate():
                raise AssertionError(step)
            case _:
                assert_never(step)

    def _compute(self, step: steps.Compute) -> None:
        branch = self._branch(self.index, step.branch)
        if step.branch in self.computed:
            raise Flaw(f"{branch.name} is computed twice")
        self.computed.add(step.branch)
        turns = int(branch.ordered and self.batch is Batch.CP_PREFILL)
        if (step.value is None) != (branch.takes is None):
            raise Flaw(f"{branch.name} takes {'an' if branch.takes else 'no'} input")
        if step.value and branch.takes:
            value = self._take(step.value, turns=turns)
            if value.terms.keys() != {Input(branch.prologue)}:
                wanted, given = self._name(Input(branch.prologue)), self._names(value)
                raise Flaw(f"{branch.name} takes {wanted} but is given {given}")
            holdings.expect_rows(self.ranks, value.rows, branch.takes)
            if branch.takes % branch.leaves.span:
                raise Flaw(f"{branch.name} leaves a span of {branch.leaves.span} but sees only {branch.takes}")
        if branch.fetch:
            if self.fetched != (self.index, step.branch):
                raise Flaw(f"{self._weights(self.index, step.branch)} were not fetched")
            self.fetched = None
        if branch.needs and self.passed.get((branch.needs.name, branch.needs.wire), 0) != branch.takes:
            raise Flaw(f"{branch.name} needs {branch.needs.name} for its rows, which were never given or lost at a cut")
        if branch.gives:
            self.passed[branch.gives.name, branch.gives.wire] = branch.takes

        output = Output(self.index, branch.name, branch.leaves.addends)
        self.due.setdefault(self.index + 1 + branch.joins_after, []).append(output)
        held = holdings.placed(self.ranks, branch.leaves.span, output.addends)
        self._put(step.result, Value({output: held}, branch.wire, True, branch.unfinalized, turns))

    def _sum(self, value: Value, into: Value) -> Value:
        if not (value.owed and into.owed):
            raise Flaw("an input is added as if it were an output")
        if value.wire != into.wire:
            raise Flaw(f"{self._names(value)} is {worded(value.wire)} but is added to {worded(into.wire)}")
        added = {term: holdings.widened(held, into.rows) for term, held in value.terms.items()}
        return into._replace(terms=into.terms | added)

    def _update(self, value: Value) -> None:
        if self.updates != self.index - 1:
            raise Flaw("the residual is updated twice" if self.index else "no stage comes before it")
        self._expect_sum(value, self.due.pop(self.index, []), self.layout.residual_span(self.batch))
        reads = self.stages[-1].declaration.reads  # a stage may read more or less, but the head reads the model's width
        if reads and self.stages[self.updates].declaration.plain_update and value.wire.width != reads.width:
            raise Flaw(f"{self._names(value)} is {value.wire.width} wide but the residual is {reads.width}")
        self.updates += 1

    def _expect_sum(self, value: Value, due: list[Output], span: int) -> None:
        for term in value.terms:
            if term not in due:
                raise Flaw(f"{self._name(term)} is not due here")
        for output in due:
            if output not in value.terms:
                raise Flaw(f"{self._name(output)} is missing")
            with self._about(output):
                holdings.expect_rows(self.ranks, value.terms[output], span)
                holdings.expect_complete(value.terms[output], output.addends)

    def _hand_over(self, step: steps.Handover) -> None:
        self._expect_updated()
        if self.part + 1 == self.layout.pp_size:
            raise Flaw("there is no further pipeline part")
        if self.selected or self.fetched:
            raise Flaw(f"the cut loses {self._weights(*self.fetched) if self.fetched else 'the selection of rows'}")
        self.values = {name: self._take(name) for name, value in list(self.values.items()) if value.owed}
        self.passed = {value: span for value, span in self.passed.items() if value in step.values}
        residual = self.stage.residual or self.stage.reads
        live = {(RESIDUAL, residual), *self.passed, *((name, value.wire) for name, value in self.values.items())}
        for name, wire in live - set(step.values):
            raise Flaw(f"the cut loses {name}, which is {worded(wire)}")
        if len(step.values) > len(live):
            raise Flaw("the cut carries a value twice, or one that is not live")
        self.part += 1

    def _plain_steps(self, stage: StagePlan) -> Iterator[PlainStep]:
        for step in stage.steps:
            if isinstance(step, steps.Fusion):
                self.step = step
                self._expect_kernel(step)
                yield from step.steps
            else:
                yield step

    def _expect_kernel(self, fusion: steps.Fusion) -> None:
        """The kernels are add + norm, reduce + add + norm, and finalize + reduce + add + norm, all of one value."""
        match fusion.steps:
            case [steps.Update(), steps.Read()]:
                fits = True
            case [*first, steps.Communicate(Collective.ALL_REDUCE) as reduce, steps.Update(name), steps.Read()]:
                finalizes = all(isinstance(step, steps.Finalize) and step.value == name for step in first)
                fits = finalizes and reduce.value == reduce.result == name
            case _:
                fits = False
        if not fits:
            raise Flaw(f"no kernel replaces {', '.join(type(step).__name__ for step in fusion.steps)}")
        if not (self.stage.plain_read and self.stages[self.index - 1].declaration.plain_update):
            raise Flaw("a kernel replaces only a plain add and a plain norm")

    def _leave_stage(self) -> None:
        self._expect_updated()
        branches = self.stage.branches
        for number, branch in enumerate(branches):
            if number not in self.computed:
                raise Flaw(f"{branch.name} is never computed")
        if len({branch.name for branch in branches}) < len(branches):
            raise Flaw("two of its branches have one name")
        self.computed = set()
        self.values = {name: value for name, value in self.values.items() if value.owed}

    def _exit(self) -> None:
        """The last stage's one output goes to the sampler, at home. Nothing else may be left."""
        due = self.due.pop(len(self.stages), [])
        for output, *_ in self.due.values():
            raise Flaw(f"{self._name(output)} is still owed at the exit")
        for name in list(self.values):
            self._expect_sum(self._take(name), due, 1)
        if self.fetched:
            raise Flaw(f"{self._weights(*self.fetched)} are fetched and never used")
        if self.part + 1 < self.layout.pp_size:
            raise Flaw(f"pipeline part {self.part + 1} is never reached")

    def _expect_updated(self) -> None:
        if self.updates < self.index:
            raise Flaw(f"the residual is stale: the update of {self.stages[self.updates].declaration.name} is missing")

    def _take(self, name: str, unfinalized: bool = False, turns: int | None = 0) -> Value:
        """Use a value that is in the given form and order. Using an owed value consumes it."""
        value = self.values.get(name)
        if value is None:
            raise Flaw(f"{name} is missing: it was never made in this stage, or has been consumed")
        if value.unfinalized != unfinalized:
            raise Flaw(f"{name} is {'not finalized' if value.unfinalized else 'already finalized'}")
        if turns is not None and value.turns != turns:
            raise Flaw(f"the rows of {name} are out of order: {'token' if turns else 'home'} order is needed")
        return self.values.pop(name) if value.owed else value

    def _put(self, name: str, value: Value) -> None:
        if name in self.values and self.values[name].owed:
            raise Flaw(f"it overwrites {self._names(self.values[name])}, which is still owed")
        self.values[name] = value

    def _branch(self, stage: int, number: int) -> Branch:
        if stage not in range(len(self.stages)) or number not in range(len(self.stages[stage].declaration.branches)):
            raise Flaw(f"stage {stage} has no branch {number}")
        return self.stages[stage].declaration.branches[number]

    @contextmanager
    def _about(self, term: Output | Input) -> Iterator[None]:
        try:
            yield
        except Flaw as flaw:
            raise Flaw(f"in {self._name(term)}, {flaw}", flaw.rank) from None

    def _name(self, term: Output | Input) -> str:
        if isinstance(term, Output):
            return f"{term.branch} of {self.stages[term.stage].declaration.name}"
        return f"the input as {term.prologue.name}" if term.prologue else "the plain input"

    def _names(self, value: Value) -> str:
        return " + ".join(map(self._name, value.terms))

    def _weights(self, stage: int, number: int) -> str:
        return f"the weights of {self._branch(stage, number).name} of {self.stages[stage].declaration.name}"
