"""The page of one plan: its ranks, its steps with the rows and sums that they move, its memory and its time."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from seamline.advice.search import Question
from seamline.advice.serving import Candidate
from seamline.advice.timing import Bound, StepTime
from seamline.cli.pages import render
from seamline.cli.plan_report import Line, Report, summary
from seamline.cli.wording import runs
from seamline.planning.layout import Layout
from seamline.planning.placement import Group

MOST_RANKS_DRAWN = 16  # beside each step
MOST_RANKS_IN_GRID = 256


@dataclass(frozen=True)
class Bar:
    label: str
    parts: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def plan_page(model: str, report: Report, candidate: Candidate, question: Question) -> str:
    layout, hardware, workload = candidate.layout, question.hardware, question.workload
    drawn = min(layout.tp_size, MOST_RANKS_DRAWN)
    lines = [line for folded in report.batches.values() for alike in folded for s in alike.stages for line in s.steps]
    estimate = candidate.estimate(workload)
    return render(
        "plan.html",
        model=model,
        report=report,
        summary=summary(report),
        layout=layout,
        hardware=hardware,
        workload=workload,
        estimate=estimate,
        grid=_grid(layout, hardware.devices_per_host),
        drawn=drawn,
        placements=dict.fromkeys(line.leaves for line in lines if line.leaves),
        links=lambda line: _links(line, layout.tp_size, drawn),
        memory=_memory(candidate, question),
        capacity=hardware.memory_gb * 1e9 / (layout.ranks if hardware.shared else 1),
        times={name: _time(step) for name, step in candidate.sample_steps(workload).items()},
        bounds=[bound.value for bound in Bound],
    )


def _grid(layout: Layout, devices_per_host: int) -> dict[str, list[int]]:
    """Each rank's place along each axis that has more than one."""
    axes = {
        "host": Group(layout.ranks, devices_per_host),
        "replica": Group(layout.dp_size, layout.replica_ranks),
        "pipeline part": Group(layout.pp_size, layout.tp_size),
        "attention DP": Group(layout.attn_dp_size, layout.dp_group_ranks),
        "attention CP": Group(layout.attn_cp_size, layout.attention_tp),
        "attention TP": Group(layout.attention_tp),
        "MoE DP": Group(layout.moe_dp_size, layout.ep_size * layout.moe_tp),
        "EP": Group(layout.ep_size, layout.moe_tp),
        "FFN TP": Group(layout.moe_tp),
        "DWDP": Group(layout.dwdp_size),
    }
    ranks = range(min(layout.ranks, MOST_RANKS_IN_GRID))
    places = {name: [group.index(rank) for rank in ranks] for name, group in axes.items()}
    return {"rank": list(ranks)} | {name: indices for name, indices in places.items() if any(indices)}


def _links(line: Line, width: int, drawn: int) -> list[tuple[list[int], bool]]:
    """The drawn members of each of a collective's groups, within their part, and whether the group goes on."""
    groups = (sorted({rank % width for rank in group}) for group in line.groups)
    return [([rank for rank in group if rank < drawn], group[-1] >= drawn) for group in groups if group[0] < drawn]


def _memory(candidate: Candidate, question: Question) -> list[Bar]:
    """Neighbours that hold the same share a bar. A layout that does not fit is shown with one request."""
    capacity = candidate.capacity_for(question.workload)
    running, rows, buffers = (
        (capacity.group_running, capacity.group_rows, capacity.buffer_bytes) if capacity else (1, 1, 0)
    )
    bars = []
    for held, pairs in groupby(enumerate(candidate.footprints), lambda pair: pair[1]):
        parts = {
            "weights": held.weight_bytes,
            "cache and state": running * held.request_bytes(question.workload.cached_tokens, rows),
            "buffers": buffers,
            "runtime": question.hardware.reserved_bytes(candidate.layout.ranks),
        }
        ranks = [rank for rank, _ in pairs]
        bars.append(Bar(f"rank{'s' * (len(ranks) > 1)} {runs(ranks, ', ')}", dict(parts)))
    return bars


def _time(step: StepTime) -> list[Bar]:
    """In milliseconds, the longest first."""
    by_name: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (name, bound), seconds in step.seconds.items():
        by_name[name][bound.value] = 1e3 * seconds
    return sorted((Bar(name, parts) for name, parts in by_name.items()), key=lambda bar: -bar.total)
