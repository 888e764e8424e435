"""Finds the best layouts for a workload: every coarse split of the ranks, then the finer flags of the best few."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

from seamline.advice.hardware import MOST_ADVISED_RANKS, Hardware
from seamline.advice.plan_cost import cost_plan
from seamline.advice.serving import Candidate, Estimate, Limits, Workload
from seamline.advice.shard_sizes import ShardSizes
from seamline.errors import InputError, LayoutError
from seamline.flags import spelled
from seamline.planning.layout import LISTED, MOST_RANKS, Layout
from seamline.planning.numerics import DEFAULT_NUMERICS, Numerics
from seamline.planning.shards import divisors

Flags = dict[str, Any]

MOST_PARTS = 8  # of a pipeline, unless --pp-size asks for more
REFINED = 4
CONCURRENCIES = (1, 8, 64, 512, 4096)
LEAST_GAIN = 1.02  # a flag that gains less is within the model's error, and not worth typing


@dataclass(frozen=True)
class Question:
    shard_sizes: ShardSizes
    hardware: Hardware
    workload: Workload
    limits: Limits
    pins: Flags  # fields of `Layout` that the user has chosen
    numerics: Numerics = DEFAULT_NUMERICS


class Search:
    """With a fixed number of clients, the layout with the most throughput also ends each request soonest."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._candidates: dict[Layout, Candidate] = {}
        if not question.limits.most_requests(tokens := question.workload.cached_tokens):
            raise InputError(f"--max-total-tokens cannot hold one request of this workload. Use at least {tokens}.")

    def ranked(self, rank_counts: Sequence[int]) -> list[Estimate]:
        """The layouts that fit on any of these numbers of ranks, best first."""
        layouts = [layout for ranks in rank_counts for layout in self._coarse(ranks)]
        if not layouts:
            least = least_ranks(self._question.pins)
            raise LayoutError(
                f"The layout flags need a multiple of {least} ranks, and --ranks is {rank_counts[-1]}. "
                f"Use --ranks {least}, or leave a flag out."
            )
        coarse = self._best_first(layouts)
        if not coarse:
            raise InputError(self._why_nothing_fits(rank_counts[-1]))
        refined = [self._refined(estimate).layout for estimate in coarse[:REFINED]]
        rest = [estimate for estimate in coarse if estimate.layout not in refined]
        return sorted([*self._best_first(dict.fromkeys(refined)), *rest], key=_merit, reverse=True)

    def trade_off(self, layouts: Sequence[Layout]) -> dict[int, Estimate]:
        """The best of `layouts` at each concurrency from 1 up, until more clients would only queue."""
        workload, best = self._question.workload, {}
        for concurrency in sorted({workload.concurrency, *CONCURRENCIES}):
            best[concurrency] = self._best_first(layouts, replace(workload, concurrency=concurrency))[0]
            if best[concurrency].queued and concurrency >= workload.concurrency:
                break
        return best

    def candidate(self, layout: Layout) -> Candidate:
        if layout not in self._candidates:
            asked = self._question
            drawn = cost_plan(asked.shard_sizes, asked.shard_sizes.decoder.plan(layout, asked.numerics))
            self._candidates[layout] = Candidate(drawn, asked.hardware, asked.limits)
        return self._candidates[layout]

    def _best_first(self, layouts: Iterable[Layout], workload: Workload | None = None) -> list[Estimate]:
        workload = workload or self._question.workload
        estimates = (self.candidate(layout).estimate(workload) for layout in layouts if self._could_fit(layout))
        return sorted(filter(None, estimates), key=_merit, reverse=True)

    def _could_fit(self, layout: Layout) -> bool:
        """A replica holds each weight at least once, which rules many layouts out before they are planned."""
        hardware = self._question.hardware
        devices = 1 if hardware.shared else layout.ranks
        return self._question.shard_sizes.weight_bytes * layout.dp_size <= devices * hardware.memory_gb * 1e9

    def _coarse(self, ranks: int) -> list[Layout]:
        """Replicas, pipeline parts and attention DP in full, and three ways to hold the experts."""
        pins, most_parts = self._question.pins, min(MOST_PARTS, self._question.shard_sizes.decoder.layers)
        choices: list[Flags] = []
        for replicas in divisors(ranks):
            for parts in divisors(ranks // replicas):
                size = ranks // replicas // parts
                split = {"dp_size": replicas, "pp_size": parts, "tp_size": size}
                if any(pins.get(name, value) != value for name, value in split.items()):
                    continue
                if parts <= most_parts or "pp_size" in pins:
                    experts = {"ep_size": size // pins.get("moe_dp_size", 1)}
                    ways: tuple[Flags, ...] = ({}, experts, experts | {"moe_a2a_backend": "alltoall"})
                    choices += [split | {"attn_dp_size": groups} | way for groups in divisors(size) for way in ways]
        return self._layouts(choices)

    def _refined(self, best: Estimate) -> Estimate:
        """Try each finer choice in turn, and keep what gains, until none does. None may leave a pin without effect."""
        idle_flags = self._question.shard_sizes.decoder.idle_flags
        while True:
            start = best
            for options in _finer_choices(best.layout, self._question.hardware.devices_per_host):
                varied, idle = self._layouts(vars(best.layout) | option for option in options), idle_flags(best.layout)
                tried = self._best_first(layout for layout in varied if set(idle_flags(layout)) <= set(idle))
                if tried and _merit(tried[0]) > LEAST_GAIN * _merit(best):
                    best = tried[0]
            if best is start:
                return best

    def _layouts(self, choices: Iterable[Flags]) -> list[Layout]:
        """Those that are valid under the pins, and set no flag in vain that the user has not."""
        pins, decoder = self._question.pins, self._question.shard_sizes.decoder
        pinned = tuple(f"{spelled(name)} " for name in pins)
        layouts: dict[Layout, None] = {}
        for choice in choices:
            with suppress(LayoutError):
                layouts[Layout(**{**choice, **pins})] = None
        return [layout for layout in layouts if all(note.startswith(pinned) for note in decoder.idle_flags(layout))]

    def _why_nothing_fits(self, ranks: int) -> str:
        asked = self._question
        hardware, workload = asked.hardware, asked.workload
        tokens = workload.input_len + workload.output_len
        needs = (
            f"{asked.shard_sizes.weight_bytes / 1e9:,.1f} GB of weights and one request of {tokens:,} tokens "
            f"({tokens * asked.shard_sizes.cache_bytes_per_token / 1e9:,.1f} GB of cache)"
        )
        smaller = "use --quantization, or a shorter --input-len"
        if hardware.shared:
            return f"No layout fits {needs} in this machine's {hardware.memory_gb:,.1f} GB. Free some, {smaller}."
        host = hardware.devices_per_host
        counts = sorted({*range(1, host), *range(host, 16 * host, host), *(host << power for power in range(4, 13))})
        # Once the weights are a small part of each device, whatever is still too large does not divide.
        most = min(MOST_ADVISED_RANKS, max(8 * host, 8 * asked.shard_sizes.weight_bytes / 1e9 / hardware.memory_gb))
        for more in (count for count in counts if ranks < count <= most):
            fitting = (layout for layout in self._coarse(more) if layout.dp_size == asked.pins.get("dp_size", 1))
            if any(self._could_fit(layout) and self.candidate(layout).capacity_for(workload) for layout in fitting):
                return f"No layout fits {needs} on {ranks} x {hardware.name}. {more} ranks would: use --ranks {more}."
        return f"No layout fits {needs} on {ranks} x {hardware.name}, nor on more. Pin fewer flags, {smaller}."


def _merit(estimate: Estimate) -> float:
    return estimate.tokens_per_second


def with_listed_sizes(pins: Flags) -> Flags:
    """A number for each part or rank also says how many there are."""
    lists = {size: pins[name] for name, size in LISTED.items() if isinstance(pins.get(name), (list, tuple))}
    return {size: len(numbers) for size, numbers in lists.items() if numbers} | pins


def least_ranks(pins: Flags) -> int:
    """The fewest ranks on which these layout flags can all hold. Any multiple will do too."""
    for name, value in pins.items():  # each alone first, so that a bad value is refused under its own name
        if name in LISTED:
            continue
        divides = type(value) is int and 0 < value <= MOST_RANKS and name not in ("pp_size", "dp_size")
        Layout(**{"tp_size": value if divides else 1, name: value})

    def size(name: str) -> int:
        return int(pins.get(name) or 1)

    grids = size("attn_dp_size") * size("attn_cp_size"), size("moe_dp_size") * size("ep_size")
    least = lcm(*grids, *map(size, ("dwdp_size", "moe_dense_tp_size", "shared_experts_tp_size")))
    return Layout(**{"tp_size": least, **pins}).ranks


def _finer_choices(layout: Layout, host: int) -> Iterator[list[Flags]]:
    """None changes the answer, so --gather-dtype is not among them."""
    sizes = divisors(layout.tp_size)
    resident: Flags = {"ep_size": 1, "moe_dp_size": 1, "moe_a2a_backend": "none", "dwdp_size": 1}
    yield [{"moe_dense_tp_size": size} for size in (None, 1, layout.attention_tp, host) if size != layout.tp_size]
    yield [{"ep_size": size} for size in sizes] + [resident]
    yield [{"moe_dp_size": size, "ep_size": max(1, layout.ep_size // size)} for size in sizes[:4]]
    yield [{**resident, "dwdp_size": size} for size in sizes if size <= host][-1:]
    yield [{"shared_experts_tp_size": size} for size in (None, 1)]
    yield [{"attn_cp_size": size, "enable_prefill_cp": size > 1} for size in divisors(layout.dp_group_ranks)[:4]]
    yield [{"enable_layernorm_sp": True}, {"enable_attn_tp_input_scattered": True}]
    yield [{"enable_two_batch_overlap": True}] if layout.dispatches else []
