"""The memory of each rank. The engine's start, `seamline plan` and `seamline advise` all take it from here."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from seamline.advice.budget import RankMemory
from seamline.advice.buffers import BufferConfig, trace_buffer_bytes
from seamline.advice.plan_cost import PlanCost, StageCost, shard_keys
from seamline.checkpoint.section import MAX_SIZE
from seamline.kernels.operands import PAGE_TOKENS
from seamline.loading.counting import Ring
from seamline.loading.loader import ring_pages
from seamline.planning.layout import BatchKind


@dataclass(frozen=True)
class Footprint:
    """What one rank holds, apart from the buffers of a step."""

    weight_bytes: int
    cache_bytes_per_token: int
    recurrence_bytes: int  # for each request
    windows: tuple[Ring, ...]  # the caches of sliding windows, with one entry for each length

    def request_bytes(self, tokens: int, step_rows: int) -> int:
        """What a request of so many tokens fills. A step stores all its rows before any attends, on top of a window."""
        window_bytes = sum(min(tokens, ring.tokens + step_rows) * ring.bytes_per_token for ring in self.windows)
        return tokens * self.cache_bytes_per_token + self.recurrence_bytes + window_bytes

    def reserved(self, step_rows: int, buffer_bytes: int, context: int = MAX_SIZE) -> RankMemory:
        """What the engine sets aside. It holds each window's ring whole, however short the request."""
        state_bytes = self.recurrence_bytes
        for ring in self.windows:
            state_bytes += ring_pages(ring.tokens, step_rows, context) * PAGE_TOKENS * ring.bytes_per_token
        return RankMemory(self.weight_bytes, self.cache_bytes_per_token, state_bytes, ceil(buffer_bytes / step_rows))


class MemoryModel:
    """Of one plan. Each list has an entry for each rank of a replica."""

    def __init__(self, plan_cost: PlanCost) -> None:
        self._plan_cost = plan_cost
        self._traced: dict[BufferConfig, list[int]] = {}
        self.footprints = _footprints(plan_cost)

    def buffer_bytes(self, config: BufferConfig) -> list[int]:
        if config not in self._traced:
            self._traced[config] = trace_buffer_bytes(self._plan_cost, config)
        return self._traced[config]


def _footprints(plan_cost: PlanCost) -> list[Footprint]:
    layout, parts = plan_cost.layout, plan_cost.plan.parts
    stage_costs = plan_cost.stage_costs[BatchKind.WHOLE]

    # Ranks with the same shard of every branch hold the same, so the first of them is counted for all.
    first_with_key: dict[tuple[int, ...], int] = {}
    representatives = []
    for rank, key in enumerate(shard_keys(stage_costs, layout.tp_size)):
        representatives.append(first_with_key.setdefault(key, rank))

    stages_in_part: list[list[tuple[StageCost, int]]] = [[] for _ in range(layout.pp_size)]
    for stage_cost in stage_costs:
        for part, count in Counter(parts[index] for index in stage_cost.stages).items():
            stages_in_part[part].append((stage_cost, count))

    footprints = []
    for stages in stages_in_part:
        counted = {rank: _footprint(stages, rank) for rank in first_with_key.values()}
        footprints += [counted[rank] for rank in representatives]
    return footprints


def _footprint(stages: list[tuple[StageCost, int]], rank: int) -> Footprint:
    """`stages` are the distinct ones of the rank's pipeline part, each with how often it occurs there."""
    weight_bytes = cache_bytes = recurrence_bytes = 0
    tied_bytes: dict[int, int] = {}  # by tie id, since tied weights are held once
    window_bytes: Counter[int] = Counter()  # for each token, by the window's length
    for stage_cost, count in stages:
        all_contents = [stage_cost.kind.rules, *(shards.of(rank) for shards in stage_cost.shards)]
        for contents, tie_ids in zip(all_contents, stage_cost.kind.tie_ids, strict=True):
            weight_bytes += count * contents.vector_bytes
            for stack, tie_id in zip(contents.stacks, tie_ids, strict=True):
                if tie_id is None:
                    weight_bytes += count * stack.bytes
                else:
                    tied_bytes[tie_id] = stack.bytes
            cache_bytes += count * contents.cache_bytes_per_token
            recurrence_bytes += count * contents.recurrence_bytes
            for ring in contents.rings:
                window_bytes[ring.tokens] += count * ring.bytes_per_token
    windows = tuple(Ring(tokens, size) for tokens, size in window_bytes.items())
    return Footprint(weight_bytes + sum(tied_bytes.values()), cache_bytes, recurrence_bytes, windows)
