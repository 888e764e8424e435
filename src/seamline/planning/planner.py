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
from seamline.planning.layout import Batch, Layout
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
    Keep,
    PlainStep,
    Plan,
    Read,
    Reorder,
    RunPrologue,
    Select,
    StagePlan,
    Step,
    Update,
)
from seamline.planning.shards import share


def make_plan(declare: Callable[[Batch], Sequence[Declaration]], layout: Layout, numerics: Numerics) -> Plan:
    stages = {batch: tuple(_plan_stages(declare(batch), layout, batch)) for batch in layout.batches}
    return Plan(layout, numerics, stages)


@dataclass(frozen=True)
class _Value:
    name: str
    placement: Placement
    wire: Wire
    unfinalized: bool = False


def _plan_stages(stages: Sequence[Declaration], layout: Layout, batch: Batch) -> Iterator[StagePlan]:
    span = layout.residual_span(batch)
    parts = _parts(stages, layout)
    owed: list[tuple[int, _Value]] = []  # each with the stage whose boundary settles it

    for index, stage in enumerate(stages):
        boundary = _Boundary()
        if index:
            boundary.settle([value for due, value in owed if due == index], span)
            owed = [(due, value) for due, value in owed if due != index]
        cuts = parts[index] - parts[index - 1] if index else 0
        if stage.reads:
            owed = [(due, boundary.finalize(value) if cuts else value) for due, value in owed]
            if cuts:
                live = {RESIDUAL: stage.residual or stage.reads} | {value.name: value.wire for _, value in owed}
                boundary.steps += [Handover((*live.items(), *_needed_from_before(stages[index:])))] * cuts
            boundary.steps += [Select(), Read()] if stage.selects else [Read()]
            boundary.inputs[INPUT, span] = _Value(INPUT, Placement(span), stage.reads)
        if cuts or not index:
            boundary.steps += _next_fetch(stages, parts, index, 0)

        for number, branch in enumerate(stage.branches):
            output = boundary.compute(number, branch, span, in_home_order=batch is Batch.CP_PREFILL)
            owed.append((index + 1 + branch.joins_after, output))
            if branch.fetch:
                boundary.steps += _next_fetch(stages, parts, index, number + 1)

        fusable = index and stages[index - 1].plain_update and stage.plain_read and not layout.disable_fusion
        yield StagePlan(stage, _fused(boundary.steps) if fusable else tuple(boundary.steps))


class _Boundary:
    """Collects the steps before and within one stage."""

    def __init__(self) -> None:
        self.steps: list[PlainStep] = []
        self.inputs: dict[tuple[str, int], _Value] = {}  # by form and span, so that branches share a move

    def settle(self, outputs: list[_Value], span: int) -> None:
        """Bring the sum of `outputs` onto the residual's span, reducing as few partial sums as can be."""
        alike: dict[Placement, list[_Value]] = {}
        for output in outputs:
            alike.setdefault(output.placement, []).append(output)
        sums = [self._add_locally(values) for values in alike.values()]
        host, *guests = sorted(sums, key=lambda value: (-value.placement.addends, -value.placement.span))

        # A guest enters the host's sum as it is if its addends lie among the host's, or else on each row's home rank.
        # Those ranks lie in just one of the host's replicas, so if others count too, the sum goes through home.
        for guest in guests:
            addends = guest.placement.addends
            nested = host.placement.addends % addends == 0
            entering = self._keep(guest, addends, guest.name) if nested else self._move(guest, 1, guest.name)
            self.steps.append(Add(entering.name, host.name))
        if guests and span != host.placement.addends:
            host = self._move(host, 1, host.name)
        self.steps.append(Update(self._move(host, span, host.name).name))

    def _add_locally(self, values: list[_Value]) -> _Value:
        first, *rest = sorted(values, key=lambda value: not value.unfinalized)
        rest = [self.finalize(value) for value in rest]
        first = self.finalize(first, plus=rest.pop(0).name if first.unfinalized and rest else None)
        self.steps += [Add(value.name, first.name) for value in rest]
        return first

    def finalize(self, value: _Value, plus: str | None = None) -> _Value:
        if value.unfinalized:
            self.steps.append(Finalize(value.name, plus))
        return replace(value, unfinalized=False)

    def compute(self, number: int, branch: Branch, span: int, in_home_order: bool) -> _Value:
        """Move the input to one branch and run it. Returns what it leaves owed."""
        output = _Value(branch.name, branch.leaves, branch.wire, branch.unfinalized)
        source = None if branch.takes is None else self._input(number, branch, branch.takes, span).name
        if source and branch.ordered and in_home_order:
            ordered = f"{source}.ordered"
            self.steps += [Reorder(source, True, ordered), Compute(number, ordered, output.name)]
            output = self.finalize(output)
            self.steps.append(Reorder(output.name, False, output.name))
        else:
            self.steps.append(Compute(number, source, output.name))
        return output

    def _input(self, number: int, branch: Branch, takes: int, span: int) -> _Value:
        form = branch.prologue.name if branch.prologue else INPUT
        if branch.prologue and (form, span) not in self.inputs:
            self.steps.append(RunPrologue(number, INPUT, form))
            self.inputs[form, span] = _Value(form, Placement(span), branch.prologue.wire)
        if (form, takes) not in self.inputs:
            self.inputs[form, takes] = self._move(self.inputs[form, span], takes, f"{form}.{takes}")
        return self.inputs[form, takes]

    def _move(self, value: _Value, target: int, result: str) -> _Value:
        """The three rules."""
        span, addends = value.placement.span, value.placement.addends
        if target % addends == 0 and span % target == 0:
            value = self._keep(value, target, result)
            reason = "the ranks that hold its addends all need the sum"
            return self._communicate(Collective.ALL_REDUCE, value, addends, target, result, reason)
        value = self._keep(value, addends, result)
        reason = f"its sum over {addends} ranks is needed on a span of {target}"
        value = self._communicate(Collective.REDUCE_SCATTER, value, addends, 1, result, reason)
        reason = f"rows of {target} homes are needed together"
        return self._communicate(Collective.ALL_GATHER, value, target, target, result, reason)

    def _keep(self, value: _Value, span: int, result: str) -> _Value:
        if span == value.placement.span:
            return value
        self.steps.append(Keep(value.name, span, result))
        return _Value(result, Placement(span, value.placement.addends), value.wire)

    def _communicate(self, kind: Collective, value: _Value, ranks: int, span: int, result: str, reason: str) -> _Value:
        if ranks == 1:
            return value
        self.steps.append(Communicate(kind, value.name, Group(ranks), value.wire, result, reason))
        return _Value(result, Placement(span), value.wire)


def _parts(stages: Sequence[Declaration], layout: Layout) -> list[int]:
    """The pipeline part of each stage. The embedding runs on the first part, and the head on the last."""
    layers, parts = stages[-1].layer, layout.pp_size
    counts = layout.pp_layers or [len(share(layers, parts, part)) for part in range(parts)]
    if sum(counts) != layers:
        raise LayoutError(f"--pp-layers adds up to {sum(counts)}, and the model has {layers} layers. Share out all.")
    of_layer = [part for part, count in enumerate(counts) for _ in range(count)] + [parts - 1]
    return [0, *(of_layer[stage.layer] for stage in stages[1:])]


def _needed_from_before(stages: Sequence[Declaration]) -> Iterator[tuple[str, Wire]]:
    met: set[Passed | None] = set()
    for branch in (branch for stage in stages for branch in stage.branches):
        if branch.needs and branch.needs not in met:
            yield branch.needs.name, branch.needs.wire
        met |= {branch.needs, branch.gives}


def _next_fetch(stages: Sequence[Declaration], parts: list[int], index: int, first_branch: int) -> list[Fetch]:
    """Start the next weight fetch of this part as soon as the one before has been used: a layer ahead."""
    for later in range(index, len(stages)):
        for number, branch in enumerate(stages[later].branches):
            if branch.fetch and parts[later] == parts[index] and (later, number) >= (index, first_branch):
                return [Fetch(later - index, number, branch.fetch)]
    return []


def _fused(steps: list[PlainStep]) -> tuple[Step, ...]:
    """Wrap the longest run of the form [[finalize] all-reduce] update read."""
    update = next(at for at, step in enumerate(steps) if isinstance(step, Update))
    if not isinstance(steps[update + 1], Read):
        return tuple(steps)
    first, before = update, steps[:update]
    if before and isinstance(last := before.pop(), Communicate) and last.collective is Collective.ALL_REDUCE:
        first -= 2 if before and isinstance(before[-1], Finalize) else 1
    return (*steps[:first], Fusion(tuple(steps[first : update + 2])), *steps[update + 2 :])
