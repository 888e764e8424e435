"""Derives every boundary from the declarations on its two sides.

A boundary is always the same four things: settle what is owed onto the residual's placement, update the residual,
read the next input, and move that input to each branch. Three rules take any placement to any complete one:

1. Complete, and the target span divides this span: keep the rows.
2. The addends divide the target span, which divides this span: keep the rows, then all-reduce.
3. Otherwise go through home: reduce-scatter over the addends, then all-gather over the target span.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from seamline.errors import LayoutError
from seamline.planning.declarations import Branch, Collective, Declaration, Passed, Wire
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group, Placement
from seamline.planning.plan import (
    INPUT,
    RESIDUAL,
    Add,
    Communicate,
    Compute,
    Fetch,
    Finalize,
    Fusion,
    Handover,
    Instruction,
    Keep,
    PlainInstruction,
    Plan,
    Read,
    Reorder,
    RunPrologue,
    Select,
    StagePlan,
    Update,
)
from seamline.planning.shards import shares


def make_plan(declare: Callable[[BatchKind], Sequence[Declaration]], layout: Layout, numerics: Numerics) -> Plan:
    """`declare` gives the model's stages for one kind of batch."""
    stages = {batch: tuple(_plan_stages(declare(batch), layout, batch)) for batch in layout.batches}
    return Plan(layout, numerics, stages)


@dataclass(frozen=True)
class _Value:
    name: str
    placement: Placement
    wire: Wire
    unfinalized: bool = False
    due: int = 0  # for an owed output, the stage whose boundary settles it


def _plan_stages(stages: Sequence[Declaration], layout: Layout, batch: BatchKind) -> Iterator[StagePlan]:
    parts = _pipeline_parts(stages, layout)
    owed: list[_Value] = []

    for index, stage in enumerate(stages):
        builder = _StageBuilder(layout.residual_span(batch), rows_are_dealt=batch is BatchKind.CP_PREFILL)
        is_first = index == 0
        num_cuts = 0 if is_first else parts[index] - parts[index - 1]

        if not is_first:
            builder.settle([value for value in owed if value.due == index])
            owed = [value for value in owed if value.due != index]
        if stage.reads:
            if num_cuts:
                owed = [builder.finalize(value) for value in owed]
                live = {RESIDUAL: stage.residual or stage.reads} | {value.name: value.wire for value in owed}
                handover = Handover((*live.items(), *_needed_from_before(stages[index:])))
                builder.instructions += [handover] * num_cuts
            builder.read(stage.reads, stage.selects)
        if is_first or num_cuts:
            builder.instructions += _next_fetch(stages, parts, index, first_branch=0)

        for number, branch in enumerate(stage.branches):
            owed.append(builder.compute(number, branch, due=index + 1 + branch.joins_after))
            if branch.fetch:
                builder.instructions += _next_fetch(stages, parts, index, first_branch=number + 1)

        plain_rules = not is_first and stages[index - 1].plain_update and stage.plain_read
        if plain_rules and not layout.disable_fusion:
            yield StagePlan(stage, _with_fusion(builder.instructions))
        else:
            yield StagePlan(stage, tuple(builder.instructions))


class _StageBuilder:
    """Collects the instructions of one stage and of the boundary before it."""

    def __init__(self, residual_span: int, rows_are_dealt: bool) -> None:
        self.instructions: list[PlainInstruction] = []
        self._residual_span = residual_span
        self._rows_are_dealt = rows_are_dealt  # over the CP ranks, so home order is not token order
        self._inputs: dict[tuple[str, int], _Value] = {}  # by prologue and span, so that branches share a move

    def settle(self, outputs: list[_Value]) -> None:
        """Update the residual with the sum of `outputs`, reducing as few partial sums as can be."""
        by_placement: dict[Placement, list[_Value]] = {}
        for output in outputs:
            by_placement.setdefault(output.placement, []).append(output)
        sums = [self._add_locally(values) for values in by_placement.values()]
        sums.sort(key=lambda value: (value.placement.addends, value.placement.span), reverse=True)
        total, *others = sums

        # The sum with the most addends takes in the others. One whose addends lie among those enters as it is.
        # Any other is completed first, and enters on each row's home rank alone.
        for other in others:
            addends = other.placement.addends
            if total.placement.addends % addends == 0:
                entering = self._keep(other, addends, other.name)
            else:
                entering = self._move(other, 1, other.name)
            self.instructions.append(Add(entering.name, total.name))
        # They have entered just one of the total's replicas. If the others count too, the sum must go through home.
        if others and self._residual_span != total.placement.addends:
            total = self._move(total, 1, total.name)
        total = self._move(total, self._residual_span, total.name)
        self.instructions.append(Update(total.name))

    def _add_locally(self, values: list[_Value]) -> _Value:
        """Values of equal placement add without an exchange. A MoE's finalize takes one of them along."""
        total, *others = sorted(values, key=lambda value: not value.unfinalized)
        others = [self.finalize(value) for value in others]
        plus = others.pop(0).name if total.unfinalized and others else None
        total = self.finalize(total, plus)
        self.instructions += [Add(value.name, total.name) for value in others]
        return total

    def finalize(self, value: _Value, plus: str | None = None) -> _Value:
        if not value.unfinalized:
            return value
        self.instructions.append(Finalize(value.name, plus))
        return replace(value, unfinalized=False)

    def read(self, wire: Wire, selects: bool) -> None:
        if selects:
            self.instructions.append(Select())
        self.instructions.append(Read())
        self._inputs[INPUT, self._residual_span] = _Value(INPUT, Placement(self._residual_span), wire)

    def compute(self, number: int, branch: Branch, due: int) -> _Value:
        """Move the input to one branch and run it. Returns the output, which is owed."""
        output = _Value(branch.name, branch.leaves, branch.wire, branch.unfinalized, due)
        source = None if branch.takes is None else self._input_for(number, branch, branch.takes).name
        if source and branch.ordered and self._rows_are_dealt:
            in_token_order = f"{source}.ordered"
            self.instructions.append(Reorder(source, to_tokens=True, result=in_token_order))
            self.instructions.append(Compute(number, in_token_order, output.name))
            output = self.finalize(output)
            self.instructions.append(Reorder(output.name, to_tokens=False, result=output.name))
        else:
            self.instructions.append(Compute(number, source, output.name))
        return output

    def _input_for(self, number: int, branch: Branch, span: int) -> _Value:
        """The stage's input after the branch's prologue, on `span`."""
        name = branch.prologue.name if branch.prologue else INPUT
        unmoved = (name, self._residual_span)
        if branch.prologue and unmoved not in self._inputs:
            self.instructions.append(RunPrologue(number, INPUT, name))
            self._inputs[unmoved] = _Value(name, Placement(self._residual_span), branch.prologue.wire)
        if (name, span) not in self._inputs:
            self._inputs[name, span] = self._move(self._inputs[unmoved], span, f"{name}.{span}")
        return self._inputs[name, span]

    def _move(self, value: _Value, target_span: int, result: str) -> _Value:
        """Make `value` complete on `target_span`, by the three rules. Rule 1 is rule 2 with a single addend."""
        span, addends = value.placement.span, value.placement.addends
        if target_span % addends == 0 and span % target_span == 0:
            value = self._keep(value, target_span, result)
            reason = "the ranks that hold its addends all need the sum"
            return self._communicate(Collective.ALL_REDUCE, value, addends, target_span, result, reason)
        value = self._keep(value, addends, result)
        reason = f"its sum over {addends} ranks is needed on a span of {target_span}"
        value = self._communicate(Collective.REDUCE_SCATTER, value, addends, 1, result, reason)
        reason = f"rows of {target_span} homes are needed together"
        return self._communicate(Collective.ALL_GATHER, value, target_span, target_span, result, reason)

    def _keep(self, value: _Value, span: int, result: str) -> _Value:
        if span == value.placement.span:
            return value
        self.instructions.append(Keep(value.name, span, result))
        return _Value(result, Placement(span, value.placement.addends), value.wire)

    def _communicate(
        self, collective: Collective, value: _Value, group_size: int, result_span: int, result: str, reason: str
    ) -> _Value:
        if group_size == 1:
            return value
        self.instructions.append(Communicate(collective, value.name, Group(group_size), value.wire, result, reason))
        return _Value(result, Placement(result_span), value.wire)


def _pipeline_parts(stages: Sequence[Declaration], layout: Layout) -> list[int]:
    """The pipeline part of each stage. The embedding runs on the first part, and the head on the last."""
    num_layers = stages[-1].layer
    counts = layout.pp_layers or [len(layers) for layers in shares(num_layers, layout.pp_size)]
    if sum(counts) != num_layers:
        raise LayoutError(
            f"--pp-layers adds up to {sum(counts)}, and the model has {num_layers} layers. Share out all."
        )
    part_of_layer = []
    for part, count in enumerate(counts):
        part_of_layer += [part] * count
    part_of_layer.append(layout.pp_size - 1)  # the head
    return [0] + [part_of_layer[stage.layer] for stage in stages[1:]]


def _needed_from_before(stages: Sequence[Declaration]) -> Iterator[tuple[str, Wire]]:
    """The passed values that these stages need before one of them gives it."""
    seen: set[Passed | None] = set()
    for stage in stages:
        for branch in stage.branches:
            if branch.needs and branch.needs not in seen:
                yield branch.needs.name, branch.needs.wire
            seen.update((branch.needs, branch.gives))


def _next_fetch(stages: Sequence[Declaration], parts: list[int], index: int, first_branch: int) -> list[Fetch]:
    """Start this part's next weight fetch, if it has one, as soon as the one before has been used: a layer ahead."""
    for later in range(index, len(stages)):
        if parts[later] != parts[index]:
            break
        for number, branch in enumerate(stages[later].branches):
            already_computed = later == index and number < first_branch
            if branch.fetch and not already_computed:
                return [Fetch(later - index, number, branch.fetch)]
    return []


def _with_fusion(instructions: list[PlainInstruction]) -> tuple[Instruction, ...]:
    """Wrap the longest run of the form [[finalize] all-reduce] update read."""
    update = next(at for at, instruction in enumerate(instructions) if isinstance(instruction, Update))
    if not isinstance(instructions[update + 1], Read):
        return tuple(instructions)
    start, stop = update, update + 2
    if start > 0 and _is_all_reduce(instructions[start - 1]):
        start -= 1
        if start > 0 and isinstance(instructions[start - 1], Finalize):
            start -= 1
    return (*instructions[:start], Fusion(tuple(instructions[start:stop])), *instructions[stop:])


def _is_all_reduce(instruction: PlainInstruction) -> bool:
    return isinstance(instruction, Communicate) and instruction.collective is Collective.ALL_REDUCE
