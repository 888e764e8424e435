"""The memory of each rank: weights, cache, recurrent state, and the buffers of a step."""

from collections import Counter
from dataclasses import dataclass

from seamline.advice.budget import RankMemory, step_bytes_per_row
from seamline.advice.load import Load, RowCounts
from seamline.advice.plan_cost import PlanCost, StageCost
from seamline.advice.shard_sizes import Holding
from seamline.kernels.operands import PAGE_TOKENS
from seamline.loading.counting import Ring, Stack
from seamline.planning.layout import Batch


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    cache_bytes_per_token: int
    state_bytes_per_request: int  # of recurrences
    windows: tuple[Ring, ...]  # caches that keep only the last tokens, one entry for each length
    step_bytes_per_row: int

    def as_reserved(self, step_rows: int) -> RankMemory:
        """What the engine sets aside. It holds each window whole, however short the request."""
        windows = sum((ring.tokens + step_rows + PAGE_TOKENS) * ring.bytes_per_token for ring in self.windows)
        state = self.state_bytes_per_request + windows
        return RankMemory(self.weight_bytes, self.cache_bytes_per_token, state, self.step_bytes_per_row)

    def request_bytes(self, tokens: int, step_rows: int) -> int:
        """A step stores all its rows before any attends, so a window is held for so much longer."""
        windows = sum(min(tokens, ring.tokens + step_rows) * ring.bytes_per_token for ring in self.windows)
        return tokens * self.cache_bytes_per_token + self.state_bytes_per_request + windows


def footprints(plan_cost: PlanCost) -> list[Footprint]:
    """For the ranks of one replica."""
    layout, stage_costs = plan_cost.layout, plan_cost.stage_costs[Batch.WHOLE]
    patterns = [
        shards.pattern for stage_cost in stage_costs for shards in stage_cost.shards if len(shards.distinct) > 1
    ]
    first_alike: dict[tuple[int, ...], int] = {}
    alike = [
        first_alike.setdefault(tuple(pattern[rank % len(pattern)] for pattern in patterns), rank)
        for rank in range(layout.tp_size)
    ]
    counts = [Counter(plan_cost.parts[stage] for stage in stage_cost.stages) for stage_cost in stage_costs]
    ranks = []
    for part in range(layout.pp_size):
        held = [(stage_cost, count[part]) for stage_cost, count in zip(stage_costs, counts, strict=True) if count[part]]
        distinct = {rank: _footprint(held, rank, plan_cost) for rank in first_alike.values()}
        ranks += [distinct[rank] for rank in alike]
    return ranks


def _footprint(held: list[tuple[StageCost, int]], rank: int, plan_cost: PlanCost) -> Footprint:
    weights = cache = state = 0
    windows: Counter[int] = Counter()
    tied: dict[int, int] = {}
    layer_stacks: list[Stack] = []
    for stage_cost, count in held:
        holdings = (stage_cost.kind.rules, *(shards.of(rank) for shards in stage_cost.shards))
        if 0 < stage_cost.stages[0] < len(plan_cost.parts) - 1:
            layer_stacks += [stack for holding in holdings for stack in holding.stacks]
        for holding, ties in zip(holdings, stage_cost.kind.ties, strict=True):
            weights += count * holding.vector_bytes
            for stack, tie in zip(holding.stacks, ties, strict=True):
                if tie is None:
                    weights += count * stack.bytes
                else:
                    tied[tie] = stack.bytes
            cache += count * holding.cache_bytes_per_token
            state += count * holding.recurrence_bytes
            for ring in holding.rings:
                windows[ring.tokens] += count * ring.bytes_per_token
    rings = tuple(Ring(*window) for window in windows.items())
    step = step_bytes_per_row(layer_stacks, plan_cost.layout, plan_cost.numerics)
    return Footprint(weights + sum(tied.values()), cache, state, rings, step)


def buffer_bytes(plan_cost: PlanCost, load: Load, activation_bytes: int) -> int:
    """An estimate for the fullest rank. Stages reuse one another's buffers, so the widest stage decides."""
    layout = plan_cost.layout
    rows, batch = RowCounts(layout, load), load.batch(layout)
    widest = 0.0
    for stage_cost in plan_cost.stage_costs[batch]:
        stream = filter(None, (stage_cost.declaration.residual, stage_cost.declaration.reads))
        values = rows.on(layout.residual_span(batch)) * sum(wire.width for wire in stream)
        fetched = 0
        for branch, shards in zip(stage_cost.declaration.branches, stage_cost.shards, strict=True):
            seen = rows.on(branch.takes or branch.leaves.span, stage_cost.declaration.selects)
            values += seen * (branch.wire.width + (_widths(shards.of(0)) if branch.takes else 0))
            if branch.fetch:
                fetched += layout.lanes * branch.fetch.group.size * sum(each.bytes for each in shards.of(0).experts)
        values += sum(
            rows.on(move.span, move.selected) * move.copies * move.exchange.wire.width for move in stage_cost.moves
        )
        widest = max(widest, values * activation_bytes + fetched)
    return round(widest)


def _widths(holding: Holding) -> float:
    """Of all that a branch's matrices read and write for one row."""
    return sum(
        (stack.choice[0] if stack.choice else stack.members) * (stack.inputs + stack.outputs)
        for stack in holding.stacks
    )
