"""How long one step takes, and where that time goes.

A kernel needs time for its arithmetic and time for its memory traffic, and takes the root of the sum of their squares:
near the larger of the two, but not as if they overlapped perfectly. Ranks meet at each collective, so the slowest shard
of a branch sets its time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum
from math import hypot, log, sqrt

from seamline.advice.hardware import Hardware
from seamline.advice.links import collective_seconds
from seamline.advice.load import Load, RowCounts
from seamline.advice.plan_cost import Move, PlanCost, StageCost
from seamline.advice.shard_sizes import Holding
from seamline.loading.counting import Reading, Stack
from seamline.planning.declarations import Branch, Collective

STATE_FLOPS_PER_BYTE = 1.5  # a recurrence decays, updates and reads each float32 of its state


class Bound(StrEnum):
    WEIGHTS = "reading weights"
    CACHE = "reading the cache"
    ACTIVATIONS = "moving activations"
    ARITHMETIC = "arithmetic"
    COLLECTIVES = "collectives"
    OVERHEAD = "fixed overheads"
    BUBBLES = "pipeline bubbles"


Seconds = defaultdict[tuple[str, Bound], float]
"""By the branch or the collective that takes them, and by what holds it back."""


@dataclass(frozen=True)
class StepTime:
    seconds: Seconds
    slowest_part: float  # a full pipeline finishes a step so often

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def step_time(plan_cost: PlanCost, load: Load, hardware: Hardware) -> StepTime:
    step, layout = _Step(plan_cost, load, hardware), plan_cost.layout
    seconds: Seconds = defaultdict(float)
    parts, fetching = [0.0] * layout.pp_size, [0.0] * layout.pp_size
    for stage_cost in plan_cost.stage_costs[load.batch(layout)]:
        own = step.stage(stage_cost)
        for key, value in own.items():
            seconds[key] += value * len(stage_cost.stages)
        total, fetch = sum(own.values()), step.fetches(stage_cost)
        for part, count in Counter(map(plan_cost.parts.__getitem__, stage_cost.stages)).items():
            parts[part] += count * total
            fetching[part] += count * fetch

    # Weights are fetched while earlier layers run, unless the cores that would run them do the copying.
    waits = [fetch if hardware.shared else max(0.0, fetch - busy) for fetch, busy in zip(fetching, parts, strict=True)]
    if any(waits):
        seconds["fetch", Bound.COLLECTIVES] += sum(waits)
    host = (hardware.step_us + hardware.request_us * (load.decodes + load.prompts)) * 1e-6
    seconds["host", Bound.OVERHEAD] += host
    return StepTime(seconds, max(host, *map(sum, zip(parts, waits, strict=True))))


class _Step:
    def __init__(self, plan_cost: PlanCost, load: Load, hardware: Hardware) -> None:
        self._layout = layout = plan_cost.layout
        self._load, self._hardware = load, hardware
        self._rows = RowCounts(layout, load, layout.lanes)
        self._bandwidth = hardware.bytes_per_second(layout.ranks)

    def stage(self, stage_cost: StageCost) -> Seconds:
        """Over all lanes."""
        stage, layout = stage_cost.declaration, self._layout
        seconds: Seconds = defaultdict(float)
        if stage.reads:
            rows = self._rows.on(layout.residual_span(self._load.batch(layout)))
            # The residual is read and written, an output is read, and an input written.
            moved = (
                2 * rows * ((stage.residual or stage.reads).width + stage.reads.width) * self._hardware.activation_bytes
            )
            self._kernel(seconds, "residual", 0, moved, Bound.ACTIVATIONS)
            for stack in stage_cost.kind.rules.stacks:
                self._multiply(seconds, "residual", stack, rows)
        for branch, shards in zip(stage.branches, stage_cost.shards, strict=True):
            rows = self._rows.on(branch.takes or branch.leaves.span, stage.selects)
            each = (self._branch(branch, holding, rows, stage.selects) for holding in shards.distinct)
            seconds.update(max(each, key=lambda shard: sum(shard.values())))

        exchanges = [(move.exchange.collective.value, self._move(move)) for move in stage_cost.moves]
        exchanging, computing = sum(spent for _, spent in exchanges), sum(seconds.values())
        overlaps = layout.lanes > 1 and exchanging and not self._hardware.shared
        exposed = max(0.0, 1 - computing / exchanging) if overlaps else 1
        for name, spent in exchanges:
            seconds[name, Bound.COLLECTIVES] += exposed * spent
        for key in seconds:
            seconds[key] *= layout.lanes
        return seconds

    def fetches(self, stage_cost: StageCost) -> float:
        total = 0.0
        for fetch in stage_cost.fetches:
            exchange = fetch.exchange
            size = exchange.group.size * sum(stack.bytes for stack in fetch.shards.of(0).experts)
            total += collective_seconds(exchange.collective, exchange.group, size, self._layout, self._hardware)
        return total * self._layout.lanes

    def _branch(self, branch: Branch, holding: Holding, rows: float, selected: bool) -> Seconds:
        seconds: Seconds = defaultdict(float)
        if branch.takes is None:  # it looks its rows up
            self._kernel(seconds, branch.name, 0, rows * branch.wire.bytes, Bound.ACTIVATIONS)
            return seconds

        dispatch = next((each.group for each in branch.exchanges if each.collective is Collective.ALL_TO_ALL), None)
        routed = self._rows.on(branch.takes * dispatch.size, selected) if dispatch else rows
        fetched = branch.fetch.group.size if branch.fetch else 1
        for stack in holding.stacks:
            if stack.choice:
                self._apply_experts(seconds, branch.name, stack, stack.members * fetched, routed)
            else:
                self._multiply(seconds, branch.name, stack, rows)

        load = self._load
        share = rows / (load.decodes + load.prefill_rows)  # of its DP group's rows
        for reading in holding.readings:
            self._attend(seconds, branch.name, reading, share)
        if state := holding.recurrence_bytes:
            moved = 2 * state * share * (load.decodes + load.prompts)
            self._kernel(seconds, branch.name, STATE_FLOPS_PER_BYTE * state * rows, moved, Bound.CACHE, "float32")
        return seconds

    def _multiply(self, seconds: Seconds, name: str, stack: Stack, rows: float) -> None:
        self._matmul(seconds, name, stack, stack.members, rows * stack.members)

    def _apply_experts(self, seconds: Seconds, name: str, stack: Stack, held: int, rows: float) -> None:
        """Rows choose at random, and the step waits for the unluckiest of the ranks that hold different experts."""
        assert stack.choice
        k, experts = stack.choice
        if not (held := min(held, experts)):
            return
        # The largest of n normal draws lies about sqrt(2 log n) deviations above their mean.
        deviations = self._hardware.imbalance * sqrt(2 * log(experts / held))
        chance, pairs = 1 - (1 - k / experts) ** rows, rows * k * held / experts
        used = min(held, held * chance + deviations * sqrt(held * chance * (1 - chance)))
        self._matmul(seconds, name, stack, used, min(rows * k, pairs + deviations * sqrt(pairs)))
        seconds[name, Bound.OVERHEAD] += self._hardware.kernel_us * 1e-6  # routing and grouping, or the final sum

    def _matmul(self, seconds: Seconds, name: str, stack: Stack, matrices: float, products: float) -> None:
        """So many of a stack's matrices are read, for so many products of a row and a matrix."""
        weights = stack.bytes * matrices / stack.members if stack.members else 0
        activations = products * (stack.inputs + stack.outputs) * self._hardware.activation_bytes
        bound = Bound.WEIGHTS if weights >= activations else Bound.ACTIVATIONS
        flops = 2 * products * stack.inputs * stack.outputs
        self._kernel(seconds, name, flops, weights + activations, bound, stack.format)

    def _attend(self, seconds: Seconds, name: str, reading: Reading, share: float) -> None:
        """A decode reads all its keys for one row. A prefill's rows share them, and see half the prompt on average."""
        load, cache = self._load, reading.cache
        reach, prompt = reading.reach or float("inf"), load.prompt_tokens
        decode_keys = load.decodes * min(load.context, reach)
        seen = min(prompt, reach)
        prefill_keys = load.prefill_rows * seen * (1 - seen / (2 * prompt))
        flops = 2 * reading.heads * (cache.key_width + cache.value_width) * (decode_keys + prefill_keys)
        moved = (decode_keys + load.prefill_rows) * cache.bytes_per_token
        self._kernel(seconds, name, share * flops, share * moved, Bound.CACHE, cache.format)

    def _kernel(
        self, seconds: Seconds, name: str, flops: float, moved: float, bound: Bound, format: str = "bfloat16"
    ) -> None:
        arithmetic, memory = flops / self._hardware.flops(format, self._layout.ranks), moved / self._bandwidth
        seconds[name, Bound.ARITHMETIC if arithmetic > memory else bound] += hypot(arithmetic, memory)
        seconds[name, Bound.OVERHEAD] += self._hardware.kernel_us * 1e-6

    def _move(self, move: Move) -> float:
        exchange = move.exchange
        span = move.span * exchange.group.size if exchange.collective is Collective.ALL_GATHER else move.span
        wire = exchange.wire
        row = wire.width * self._hardware.activation_bytes if wire.dtype == "float32" else wire.bytes
        size = self._rows.on(span, move.selected) * move.copies * row
        return collective_seconds(exchange.collective, exchange.group, size, self._layout, self._hardware)
