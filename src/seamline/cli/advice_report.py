"""Advice for people to read: as plain data, which is its JSON, and as text."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from seamline.advice.budget import CACHE_SHARE
from seamline.advice.command_line import flags_of, plan_flags
from seamline.advice.hardware import Hardware
from seamline.advice.serving import Estimate, Workload
from seamline.cli.wording import duration, plural, size
from seamline.engine.preparation.advising import SearchSpec
from seamline.engine.settings import Settings

SHOWN = 5
FIRST_HOST = "HOST0:29500"  # stands for an address that only the user knows
LEAST_SHARE_SHOWN = 0.1


@dataclass(frozen=True)
class Choice:
    flags: list[str]
    launch: str | None  # None if the engine cannot run what was costed, and a note then says why
    ranks: int
    concurrency: int
    ttft_ms: float
    tpot_ms: float
    tokens_per_second: float  # of output, over all ranks
    bytes_per_rank: int  # of the fullest, at its peak
    running: int  # requests in one replica
    queued: int
    bound: str
    time_shares: dict[str, float]  # the largest first


@dataclass(frozen=True)
class Advice:
    model: str
    hardware: Hardware
    workload: Workload
    kv_bytes_per_token: int  # of the whole model, held once
    weight_bytes: int  # likewise
    layouts: list[Choice]
    trade_off: list[Choice]  # the best layout at each concurrency
    notes: list[str]


def advice_on(spec: SearchSpec, ranked: Sequence[Estimate], trade_off: Mapping[int, Estimate]) -> Advice:
    question = spec.question
    return Advice(
        spec.settings.model_path,
        question.hardware,
        question.workload,
        question.shard_sizes.cache_bytes_per_token,
        question.shard_sizes.weight_bytes,
        [_choice(estimate, question.workload.concurrency, spec) for estimate in ranked],
        [_choice(estimate, concurrency, spec) for concurrency, estimate in trade_off.items()],
        [
            *question.shard_sizes.decoder.idle_flags(ranked[0].layout, question.numerics),
            *spec.notes,
            *_host_notes(spec, ranked[0]),
        ],
    )


def _choice(estimate: Estimate, concurrency: int, spec: SearchSpec) -> Choice:
    layout, capacity = estimate.layout, estimate.capacity
    one_rank = [] if layout.tp_size > 1 else ["--tp-size", "1"]
    flags = one_rank + plan_flags(layout, spec.question.numerics)
    launch_flags = one_rank + flags_of(layout) + flags_of(spec.settings.locations)
    launch_flags += flags_of(_as_costed(estimate, spec))
    command = ["seamline", "serve", spec.settings.model_path, *launch_flags]
    shares = {bound.value: share for bound, share in estimate.shares}
    return Choice(
        flags,
        shlex.join(command) if spec.runnable else None,
        layout.ranks,
        concurrency,
        estimate.ttft_ms,
        estimate.tpot_ms,
        estimate.tokens_per_second,
        max(capacity.bytes_per_rank),
        capacity.running,
        estimate.queued,
        "memory for the cache" if estimate.queued else next(iter(shares)),
        shares,
    )


def _as_costed(estimate: Estimate, spec: SearchSpec) -> Settings:
    """The given flags, and all else that the estimate assumes."""
    given, capacity = spec.settings, estimate.capacity
    running = max(given.max_running_requests, capacity.group_running)
    assumed = replace(given, chunked_prefill_size=capacity.group_rows, max_running_requests=running, auto_layout=False)
    if capacity.group_running > CACHE_SHARE * capacity.most_running and not given.max_total_tokens:
        assumed = replace(assumed, max_total_tokens=capacity.group_running * spec.question.workload.cached_tokens)
    if (hosts := _hosts(spec, estimate)) > 1:
        assumed = replace(assumed, nnodes=hosts, dist_init_addr=given.dist_init_addr or FIRST_HOST)
    return assumed


def _hosts(spec: SearchSpec, estimate: Estimate) -> int:
    return ceil(estimate.layout.ranks / spec.question.hardware.devices_per_host)


def _host_notes(spec: SearchSpec, estimate: Estimate) -> list[str]:
    if not spec.runnable or (hosts := _hosts(spec, estimate)) == 1:
        return []
    return [
        f"Run the command on each of the {hosts} hosts, with the first one's address in --dist-init-addr, "
        "a --node-rank of its own, and the same SEAMLINE_CLUSTER_KEY."
    ]


def headline(advice: Advice) -> str:
    workload = advice.workload
    return (
        f"{plural(workload.concurrency, 'request')} at once, each of {workload.input_len:,} tokens in and "
        f"{workload.output_len:,} out. {size(advice.weight_bytes)} of weights, and {size(advice.kv_bytes_per_token)} "
        f"of cache a token. {plural(len(advice.layouts), 'layout')} fit."
    )


def bounds(choice: Choice) -> str:
    shares = (f"{name} {share:.0%}" for name, share in choice.time_shares.items() if share >= LEAST_SHARE_SHOWN)
    queue = f"; {choice.running:,} requests run in a replica and {choice.queued:,} queue" if choice.queued else ""
    return ", ".join(shares) + queue


def as_text(advice: Advice) -> str:
    lines = [f"{advice.model} on {advice.hardware.name}", headline(advice)]
    for place, choice in enumerate(advice.layouts[:SHOWN], 1):
        lines += [
            "",
            f"{place}. {choice.launch or shlex.join(choice.flags)}",
            f"   {duration(choice.ttft_ms)} to the first token, {duration(choice.tpot_ms)} a token, "
            f"{choice.tokens_per_second:,.0f} tokens/s, {size(choice.bytes_per_rank)} a rank",
            f"   Bound by {bounds(choice)}",
        ]
    lines += ["", "Latency against throughput: the best layout at each concurrency", *_table(advice.trade_off)]
    if advice.notes:
        lines += ["", "Notes", *(f"  {note}" for note in advice.notes)]
    return "\n".join(lines)


def _table(choices: Sequence[Choice]) -> Iterator[str]:
    yield f"{'requests':>10}{'first token':>13}{'a token':>10}{'tokens/s':>10}  layout"
    for each in choices:
        times = f"{duration(each.ttft_ms):>13}{duration(each.tpot_ms):>10}"
        yield f"{each.concurrency:>10,}{times}{each.tokens_per_second:>10,.0f}  {' '.join(each.flags)}"
