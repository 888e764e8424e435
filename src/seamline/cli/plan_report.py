"""A plan for people to read: as plain data, which is its JSON, and as text. Equal layers are listed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import assert_never

from seamline.advice.command_line import plan_flags
from seamline.advice.footprint import Footprint
from seamline.cli.wording import plural, runs, size
from seamline.planning import plan as steps
from seamline.planning.declarations import Branch, Collective, Exchange
from seamline.planning.placement import Placement
from seamline.planning.plan import PlainStep, Plan, StagePlan

MOST_GROUPS_SHOWN = 4


@dataclass(frozen=True)
class Line:
    """A step, or an exchange inside the branch before it. Ranks are counted within one replica."""

    does: str
    fused: bool = False
    collective: str | None = None
    groups: tuple[tuple[int, ...], ...] = ()
    bytes_per_token: int | None = None  # of one row as it travels
    reason: str | None = None
    leaves: Placement | None = None  # where its value lies afterwards, if the step makes or moves one


@dataclass(frozen=True)
class Stage:
    name: str  # with * for the layer's number
    steps: tuple[Line, ...]


@dataclass(frozen=True)
class Layers:
    layers: list[int]  # the embedding counts as part of the first, and the head as one past the last
    stages: tuple[Stage, ...]

    def name_of(self, stage: Stage) -> str:
        numbers = runs(self.layers, ",")
        return stage.name.replace("*", f"{{{numbers}}}" if len(self.layers) > 1 else numbers)


@dataclass(frozen=True)
class Report:
    flags: list[str]
    grid: dict[str, int]
    batches: dict[str, list[Layers]]
    memory_per_rank: list[Footprint]
    notes: list[str]


def report_on(plan: Plan, memory: Sequence[Footprint], notes: list[str]) -> Report:
    layout = plan.layout
    grid = {
        "ranks": layout.ranks,
        "replicas": layout.dp_size,
        "pipeline_parts": layout.pp_size,
        "attention_dp": layout.attn_dp_size,
        "attention_cp": layout.attn_cp_size,
        "attention_tp": layout.attention_tp,
        "moe_dp": layout.moe_dp_size,
        "ep": layout.ep_size,
        "moe_tp": layout.moe_tp,
    }
    batches = {
        batch.value: _folded(stages, layout.tp_size, layout.residual_span(batch))
        for batch, stages in plan.stages.items()
    }
    return Report(plan_flags(layout, plan.numerics), grid, batches, list(memory), notes)


def _folded(stages: Sequence[StagePlan], width: int, residual_span: int) -> list[Layers]:
    alike: dict[tuple[Stage, ...], list[int]] = {}
    first_rank, addends = 0, dict[str, int]()
    for layer, its_stages in groupby(stages, lambda stage: stage.declaration.layer):
        listed = []
        for stage in its_stages:
            lines: list[Line] = []
            for step in stage.steps:
                fused = isinstance(step, steps.Fusion)
                for plain in step.steps if isinstance(step, steps.Fusion) else (step,):
                    ranks = range(first_rank, first_rank + width)
                    *before, last = (replace(line, fused=fused) for line in _lines(stage, plain, ranks))
                    lines += [*before, replace(last, leaves=_left_by(plain, stage, residual_span, addends))]
                    first_rank += width * isinstance(plain, steps.Handover)
            listed.append(Stage(stage.declaration.name.replace(f".{layer}.", ".*.", 1), tuple(lines)))
        alike.setdefault(tuple(listed), []).append(layer)
    return [Layers(layers, listed) for listed, layers in alike.items()]


def _left_by(step: PlainStep, stage: StagePlan, residual_span: int, addends: dict[str, int]) -> Placement | None:
    """`addends` remembers those of each branch's output."""
    match step:
        case steps.Compute():
            leaves = stage.declaration.branches[step.branch].leaves
            addends[step.result] = leaves.addends
            return leaves
        case steps.Keep():
            return Placement(step.span, addends.get(step.value, 1))
        case steps.Communicate():
            addends[step.result] = 1
            spans = {Collective.REDUCE_SCATTER: 1, Collective.ALL_GATHER: step.group.size}
            return Placement(spans.get(step.collective, residual_span))
        case steps.Read():
            return Placement(residual_span)
    return None


def _lines(stage: StagePlan, step: PlainStep, ranks: range) -> list[Line]:
    branches, exchanges = stage.declaration.branches, stage.exchanges(step)
    match step:
        case steps.Communicate():
            return [_exchange(exchanges[0], ranks, step.reason)]
        case steps.Handover():
            return [_exchange(exchange, ranks, "the next pipeline part takes over") for exchange in exchanges]
        case steps.Fetch():
            when = f"{plural(step.ahead, 'stage')} ahead" if step.ahead else "for this stage"
            reason = f"weights, {size(step.exchange.wire.bytes)} an expert, fetched {when}"
            return [replace(_exchange(step.exchange, ranks, reason), bytes_per_token=None)]
        case steps.Compute():
            branch = branches[step.branch]
            return [Line(_computes(branch)), *(_exchange(inner, ranks, f"inside {branch.name}") for inner in exchanges)]
        case steps.Keep():
            renamed = f", as {step.result}" if step.result != step.value else ""
            return [Line(f"keep {step.value} {_on(step.span)}{renamed}")]
        case steps.Finalize():
            return [Line(f"finalize {step.value}" + (f", adding {step.plus}" if step.plus else ""))]
        case steps.Add():
            return [Line(f"add {step.value} into {step.into}")]
        case steps.Update():
            return [Line(f"update the residual with {step.value}")]
        case steps.Select():
            return [Line("select the rows that need logits")]
        case steps.Read():
            return [Line("read the input")]
        case steps.RunPrologue():
            return [Line(f"make {step.result} from {step.value}")]
        case steps.Reorder():
            return [Line(f"put {step.value} in {'token' if step.to_tokens else 'home'} order")]
        case _:
            assert_never(step)


def _computes(branch: Branch) -> str:
    leaves = branch.leaves
    addends = f", in {leaves.addends} addends" if leaves.addends > 1 else ""
    late = f"; it joins {plural(branch.joins_after, 'stage')} late" if branch.joins_after else ""
    return f"compute {branch.name}, left {_on(leaves.span)}{addends}{late}"


def _on(span: int) -> str:
    return "at home" if span == 1 else f"on span {span}"


def _exchange(exchange: Exchange, ranks: range, reason: str) -> Line:
    if exchange.collective is Collective.SEND:
        groups: Iterable[Iterable[int]] = ((rank, rank + len(ranks)) for rank in ranks)
    else:
        within_part = dict.fromkeys(map(exchange.group.of, range(len(ranks))))
        groups = ((ranks[member] for member in group) for group in within_part)
    kind = exchange.collective.value
    return Line(f"{kind} {exchange.name}", False, kind, tuple(map(tuple, groups)), exchange.wire.bytes, reason)


def summary(report: Report) -> str:
    grid = report.grid
    return (
        f"{plural(grid['ranks'], 'rank')}: {plural(grid['replicas'], 'replica')} of "
        f"{plural(grid['pipeline_parts'], 'pipeline part')}. "
        f"Attention DP {grid['attention_dp']} x CP {grid['attention_cp']} x TP {grid['attention_tp']}. "
        f"MoE DP {grid['moe_dp']} x EP {grid['ep']} x TP {grid['moe_tp']}."
    )


def as_text(report: Report) -> str:
    lines = [summary(report), "The plan is proved. Steps marked | may run as one fused kernel."]
    for batch, folded in report.batches.items():
        lines += ["", f"Steps for a {batch} batch"]
        for alike in folded:
            for stage in alike.stages:
                lines.append(f"  {alike.name_of(stage)}")
                lines += (text for line in stage.steps for text in _step_text(line))
    lines += ["", "Memory", *_memory_text(report.memory_per_rank)]
    if report.notes:
        lines += ["", "Notes", *(f"  {note}" for note in report.notes)]
    return "\n".join(lines)


def _step_text(line: Line) -> Iterator[str]:
    margin = "  | " if line.fused else "    "
    if not line.collective:
        yield margin + line.does
        return
    groups = [f"[{runs(group, ' ')}]" for group in line.groups]
    if len(groups) > MOST_GROUPS_SHOWN:
        groups[2:-1] = ["..."]
    size = "" if line.bytes_per_token is None else f", {line.bytes_per_token:,} bytes a token"
    yield f"{margin}{line.does} over {' '.join(groups)}{size}: {line.reason}"


def _memory_text(memory: Sequence[Footprint]) -> Iterator[str]:
    alike: dict[str, list[int]] = {}
    for rank, needs in enumerate(memory):
        text = f"{size(needs.weight_bytes)} of weights, {size(needs.cache_bytes_per_token)} of cache a token"
        text += "".join(
            f", {size(ring.bytes_per_token)} for each of the last {ring.tokens:,}" for ring in needs.windows
        )
        if needs.state_bytes_per_request:
            text += f", {size(needs.state_bytes_per_request)} of state a request"
        alike.setdefault(text, []).append(rank)
    for text, ranks in alike.items():
        yield f"  {'each of ranks' if len(ranks) > 1 else 'rank'} {runs(ranks, ', ')}: {text}"
