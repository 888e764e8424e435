"""A plan as the cost model reads it: each distinct stage once, with its ranks' shards and the rows that it moves."""

from dataclasses import dataclass, field
from math import prod

from seamline.advice.shard_sizes import Kind, Shards, ShardSizes
from seamline.loading.counting import Stack
from seamline.planning.declarations import Collective, Declaration, Exchange
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.plan import RESIDUAL, Compute, Fetch, Handover, Plan, Select, StagePlan


@dataclass(frozen=True)
class Move:
    """An exchange into which each rank puts `copies` of each row of its block of `span` ranks."""

    exchange: Exchange
    span: int
    selected: bool  # only the rows that need logits
    copies: float = 1  # a dispatch sends a row to each rank that has any of its experts: this is the expected number


@dataclass(frozen=True)
class Fetching:
    """An exchange into which each rank puts its experts, whatever the batch."""

    exchange: Exchange
    shards: Shards


@dataclass(frozen=True)
class StageCost:
    """Stands for all stages of a plan that hold the same and run the same steps."""

    declaration: Declaration
    kind: Kind
    shards: tuple[Shards, ...]  # of each branch
    moves: tuple[Move, ...]
    fetches: tuple[Fetching, ...]
    stages: list[int] = field(default_factory=list)  # their indices


@dataclass(frozen=True)
class PlanCost:
    layout: Layout
    numerics: Numerics
    parts: tuple[int, ...]  # the pipeline part of each stage
    stage_costs: dict[Batch, list[StageCost]]


def cost_plan(shard_sizes: ShardSizes, plan: Plan) -> PlanCost:
    stage_costs = {batch: _stage_costs(shard_sizes, plan, batch) for batch in plan.stages}
    return PlanCost(plan.layout, plan.numerics, plan.parts, stage_costs)


def _stage_costs(shard_sizes: ShardSizes, plan: Plan, batch: Batch) -> list[StageCost]:
    stages = plan.stages[batch]
    seen: list[tuple[tuple[object, ...], StageCost]] = []
    for index, stage in enumerate(stages):
        key = shard_sizes.kinds[index], stage.steps
        stage_cost = next((stage_cost for other, stage_cost in reversed(seen) if other == key), None)
        if not stage_cost:
            seen.append((key, stage_cost := _stage_cost(shard_sizes, plan.layout, batch, stages, index)))
        stage_cost.stages.append(index)
    return [stage_cost for _, stage_cost in seen]


def _stage_cost(
    shard_sizes: ShardSizes, layout: Layout, batch: Batch, stages: tuple[StagePlan, ...], index: int
) -> StageCost:
    stage, residual = stages[index], layout.residual_span(batch)

    def shards_of(at: int, number: int) -> Shards:
        return shard_sizes.shards(layout, shard_sizes.kinds[at].first, number, stages[at].declaration.branches[number])

    moves, fetches, selected = [], [], False
    for step in stage.plain_steps():
        selected |= isinstance(step, Select)
        for exchange in stage.exchanges(step):
            if isinstance(step, Fetch):
                fetches.append(Fetching(exchange, shards_of(index + step.ahead, step.branch)))
            elif isinstance(step, Compute):
                branch = stage.declaration.branches[step.branch]
                copies = _copies(exchange, shards_of(index, step.branch))
                moves.append(Move(exchange, branch.takes or branch.leaves.span, selected, copies))
            elif isinstance(step, Handover):
                earlier = (branch for each in stages[:index] for branch in each.declaration.branches)
                spans = {RESIDUAL: residual} | {name: span for branch in earlier for name, span in branch.spans.items()}
                moves.append(Move(exchange, spans[exchange.name], selected))
            else:
                homes = {Collective.ALL_GATHER: 1, Collective.REDUCE_SCATTER: exchange.group.size}
                moves.append(Move(exchange, homes.get(exchange.collective, residual), selected))
    shards = tuple(shards_of(index, number) for number in range(len(stage.declaration.branches)))
    return StageCost(stage.declaration, shard_sizes.kinds[index], shards, tuple(moves), tuple(fetches))


def _copies(exchange: Exchange, shards: Shards) -> float:
    if exchange.collective is not Collective.ALL_TO_ALL or not shards.of(0).experts:
        return 1
    probs = [_chance_of_any(holding.experts[0]) for holding in shards.distinct]
    return sum(probs[shards.pattern[member]] for member in exchange.group.of(0))


def _chance_of_any(experts: Stack) -> float:
    """That a row chooses at least one of these experts, if all are equally likely."""
    assert experts.choice
    k, n = experts.choice
    return 1 - prod(max(0, n - experts.members - drawn) / (n - drawn) for drawn in range(k))
