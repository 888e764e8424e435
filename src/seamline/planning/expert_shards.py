"""Which experts, and which of their columns, each rank holds.

Expert parallelism gives each MoE TP group some of the experts. Within the group, tensor parallelism would give each
rank some columns of every expert. But shard edges fall on grains, and an expert may have too few to go round:
Granite's have 4, which would leave half of 8 ranks empty. So the ranks form teams. Each team takes some of the experts,
and divides their columns. The group adds up all its ranks' outputs, so the plan is the same.
"""

from dataclasses import dataclass
from functools import lru_cache

from seamline.planning.layout import Layout
from seamline.planning.shards import Parts, column_share, parts_from_weights, shares

EVEN_ENOUGH = 0.875  # the lightest rank's load over the heaviest's


@dataclass(frozen=True)
class ExpertShard:
    experts: range
    columns: range  # of each of those experts


def place_experts(num_experts: int, columns: int, layout: Layout) -> tuple[ExpertShard, ...]:
    """The shards of one copy of the experts, in rank order. The pattern repeats over a pipeline part."""
    if layout.dwdp_size > 1:
        return _place(num_experts, columns, ep_parts=layout.dwdp_size, tp_parts=1)
    ep_parts = layout.parts(layout.ep_size, stride=layout.moe_tp)
    return _place(num_experts, columns, ep_parts, tp_parts=layout.parts(layout.moe_tp))


@lru_cache(maxsize=1024)
def _place(num_experts: int, columns: int, ep_parts: Parts, tp_parts: Parts) -> tuple[ExpertShard, ...]:
    shards: list[ExpertShard] = []
    for experts in shares(num_experts, ep_parts):
        shards += expert_shards(experts, columns, tp_parts)
    return tuple(shards)


def expert_shards(experts: range, columns: int, parts: Parts) -> tuple[ExpertShard, ...]:
    """One shard for each rank of a MoE TP group."""
    # A cache cannot take the range itself: all empty ranges are equal, wherever they start.
    return _even_shards(experts.start, experts.stop, columns, parts)


@lru_cache(maxsize=1 << 14)
def _even_shards(first_expert: int, stop_expert: int, columns: int, parts: Parts) -> tuple[ExpertShard, ...]:
    """From the largest teams that load the ranks evenly enough.

    Large teams of one size come first, since their load depends least on which experts a token chooses.
    """
    experts = range(first_expert, stop_expert)
    weights = parts if isinstance(parts, tuple) else (1,) * parts
    num_ranks = len(weights)
    largest_first = range(num_ranks, 0, -1)
    equal_team_sizes = [size for size in largest_first if num_ranks % size == 0]
    other_team_sizes = [size for size in largest_first if num_ranks % size != 0]

    tried = []
    for team_size in equal_team_sizes + other_team_sizes:
        shards = _shards_in_teams(experts, columns, weights, team_size)
        if _evenness(shards, weights) >= EVEN_ENOUGH:
            return shards
        tried.append(shards)
    return max(tried, key=lambda shards: _evenness(shards, weights))


def _shards_in_teams(experts: range, columns: int, weights: tuple[int, ...], team_size: int) -> tuple[ExpertShard, ...]:
    total_weight = sum(weights)
    weight_so_far = 0
    start = 0
    shards = []
    for first_rank in range(0, len(weights), team_size):
        team_weights = weights[first_rank : first_rank + team_size]
        weight_so_far += sum(team_weights)
        stop = round(len(experts) * weight_so_far / total_weight)
        team_parts = parts_from_weights(team_weights)
        for member in range(len(team_weights)):
            shards.append(ExpertShard(experts[start:stop], column_share(columns, team_parts, member)))
        start = stop
    return tuple(shards)


def _evenness(shards: tuple[ExpertShard, ...], weights: tuple[int, ...]) -> float:
    loads = [len(shard.experts) * len(shard.columns) / weight for shard, weight in zip(shards, weights, strict=True)]
    return min(loads) / max(loads) if any(loads) else 1.0
