"""How the ranks of a MoE TP group divide their experts.

Tensor parallelism gives each rank some columns of every expert. But shard edges fall on grains, and an expert may have
too few to go round: Granite's have 4, which would leave half of 8 ranks empty. So the ranks form teams. Each team takes
some of the experts, and divides their columns. The group adds up all its ranks' outputs, so the plan is the same.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from seamline.planning.shards import Parts, column_share

EVEN_ENOUGH = 0.875  # the lightest rank's load over the heaviest's


@dataclass(frozen=True)
class ExpertShard:
    experts: range
    columns: range  # of each of those experts


@lru_cache(maxsize=1 << 14)
def expert_shards(experts: range, columns: int, parts: Parts) -> tuple[ExpertShard, ...]:
    """One for each rank of the group, from the largest teams that load the ranks evenly enough.

    Large teams of one size come first, since their load depends least on which experts a token chooses.
    """
    weights = parts if isinstance(parts, tuple) else (1,) * parts
    team_sizes = sorted(range(1, len(weights) + 1), key=lambda size: (len(weights) % size > 0, -size))
    tried = []
    for team_size in team_sizes:
        shards = _in_teams(experts, columns, weights, team_size)
        if _evenness(shards, weights) >= EVEN_ENOUGH:
            return shards
        tried.append(shards)
    return max(tried, key=lambda shards: _evenness(shards, weights))


def _in_teams(experts: range, columns: int, weights: tuple[int, ...], team_size: int) -> tuple[ExpertShard, ...]:
    teams = [weights[first : first + team_size] for first in range(0, len(weights), team_size)]
    edges = [round(len(experts) * weight / sum(weights)) for weight in accumulate(map(sum, teams), initial=0)]
    shards = []
    for team, (start, stop) in zip(teams, pairwise(edges), strict=True):
        held = experts[start:stop]
        shards += [ExpertShard(held, column_share(columns, _parts(team), member)) for member in range(len(team))]
    return tuple(shards)


def _parts(weights: tuple[int, ...]) -> Parts:
    return weights if len(set(weights)) > 1 else len(weights)


def _evenness(shards: tuple[ExpertShard, ...], weights: tuple[int, ...]) -> float:
    loads = [len(shard.experts) * len(shard.columns) / weight for shard, weight in zip(shards, weights, strict=True)]
    return min(loads) / max(loads) if any(loads) else 1.0
