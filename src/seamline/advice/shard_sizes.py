"""What each rank holds for each branch, on any layout. The blocks themselves say so, by loading into a survey."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import lcm
from typing import Any, cast

from seamline.blocks.decoder import Decoder
from seamline.loading.counting import CountingLoader, Reading, Ring, Stack
from seamline.loading.precision import Precision
from seamline.planning.declarations import Branch
from seamline.planning.layout import Batch, Layout


@dataclass(frozen=True)
class Holding:
    """What one rank loads for one branch, or for a stage's own read and update."""

    stacks: tuple[Stack, ...]
    readings: tuple[Reading, ...]
    rings: tuple[Ring, ...]  # each as long as its window
    vector_bytes: int
    cache_bytes_per_token: int
    recurrence_bytes: int

    @property
    def experts(self) -> tuple[Stack, ...]:
        return tuple(stack for stack in self.stacks if stack.choice)


@dataclass(frozen=True)
class Shards:
    """The holdings of all ranks of a pipeline part. Few differ, however many ranks there are."""

    distinct: tuple[Holding, ...]
    pattern: tuple[int, ...]  # rank r has distinct[pattern[r % len(pattern)]]

    def of(self, rank: int) -> Holding:
        return self.distinct[self.pattern[rank % len(self.pattern)]]


@dataclass(frozen=True, eq=False)
class Kind:
    """Stages that declare the same and hold weights of the same shapes."""

    first: int  # the index of one that stands for them all
    rules: Holding  # what each holds beside its branches, on every rank
    ties: tuple[tuple[int | None, ...], ...]  # for the rules, then each branch: equal for stacks that are held once


class ShardSizes:
    """A search asks about hundreds of layouts. Like stages, and layouts that a block cannot tell apart, count once."""

    def __init__(self, decoder: Decoder, precision: Precision) -> None:
        self.decoder, self.precision = decoder, precision
        self._known: defaultdict[tuple[int, int], dict[tuple[str, ...], dict[tuple[Any, ...], Shards]]]
        self._known = defaultdict(dict)
        plan, counter = decoder.plan(Layout()), CountingLoader(precision, rows=1)
        so_far = [_holding(counter), *(_holding(counter) for _ in decoder.load(plan, 0, counter))]
        self.weight_bytes, self.cache_bytes_per_token = counter.weight_bytes, counter.cache_bytes_per_token
        uses = Counter(stack.source for stack in counter.stacks)
        tie_of = {source: number for number, source in enumerate(uses) if uses[source] > 1}

        def ties_in(holding: Holding) -> tuple[int | None, ...]:
            return tuple(tie_of.get(stack.source) for stack in holding.stacks)

        self.kinds: list[Kind] = []  # of each stage
        alike: dict[object, Kind] = {}
        for index, stage in enumerate(plan.stages[Batch.WHOLE]):
            whole = _added(so_far[index], so_far[index + 1])
            if (key := (stage.declaration, whole, ties_in(whole))) not in alike:
                branches = enumerate(stage.declaration.branches)
                held = [self.shards(plan.layout, index, number, branch).of(0) for number, branch in branches]
                rules = reduce(_without, held, whole)
                alike[key] = Kind(index, rules, tuple(map(ties_in, (rules, *held))))
            self.kinds.append(alike[key])

    def shards(self, layout: Layout, stage: int, number: int, branch: Branch) -> Shards:
        """Of the branch that has this `number` and declaration in a `stage` of the layout's plan."""
        known, period = self._known[stage, number], _period(branch)
        for names, by_values in known.items():
            if shards := by_values.get((period, *(getattr(layout, name) for name in names))):
                return shards

        watched, block = _Watched(layout), self.decoder.stages[stage][1].terms[number][0]
        places: dict[Holding, int] = {}
        pattern = []
        for rank in range(period):
            counter = CountingLoader(self.precision, rows=1)
            block.load(cast(Layout, watched), rank, counter)
            pattern.append(places.setdefault(_holding(counter), len(places)))
        shards = Shards(tuple(places), tuple(pattern))
        known.setdefault(tuple(watched.seen), {})[period, *watched.seen.values()] = shards
        return shards


class _Watched:
    """Stands in for a layout, and notes what is asked of it."""

    parts = Layout.parts  # so that what this asks is noted, and not the method

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.seen: dict[str, object] = {}

    def __getattr__(self, name: str) -> object:
        return self.seen.setdefault(name, getattr(self._layout, name))


def _period(branch: Branch) -> int:
    """Ranks that neither add to one sum nor exchange are copies of one another."""
    groups = [exchange.group for exchange in (*branch.exchanges, branch.fetch) if exchange]
    return lcm(branch.leaves.addends, *(group.size * group.stride for group in groups))


def _holding(counter: CountingLoader) -> Holding:
    sizes = counter.vector_bytes, counter.cache_bytes_per_token, counter.recurrence_bytes
    return Holding(tuple(counter.stacks), tuple(counter.readings), tuple(counter.rings), *sizes)


def _added(before: Holding, after: Holding) -> Holding:
    return _difference(after, before, lambda items, earlier: items[len(earlier) :])


def _without(whole: Holding, part: Holding) -> Holding:
    def rest(items: tuple[Any, ...], removed: tuple[Any, ...]) -> tuple[Any, ...]:
        left = list(items)
        for item in removed:
            left.remove(item)
        return tuple(left)

    return _difference(whole, part, rest)


def _difference(a: Holding, b: Holding, less: Callable[[Any, Any], Any]) -> Holding:
    return Holding(
        less(a.stacks, b.stacks),
        less(a.readings, b.readings),
        less(a.rings, b.rings),
        a.vector_bytes - b.vector_bytes,
        a.cache_bytes_per_token - b.cache_bytes_per_token,
        a.recurrence_bytes - b.recurrence_bytes,
    )
