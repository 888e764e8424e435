"""From the times of single steps to what users see: time to first token, time per token and throughput.

`concurrency` clients each send a new request as soon as their last has ended. As many run as memory allows, and the
rest queue. Running requests arrive in bursts. A burst's prompts are cut into chunks, each of which shares a step with
the decodes of the others, and slows them down. In a round, every decoding request gets one token.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from math import ceil

from seamline.advice.budget import Budget
from seamline.advice.footprint import Footprint, buffer_bytes, footprints
from seamline.advice.hardware import Hardware
from seamline.advice.load import Load
from seamline.advice.plan_cost import PlanCost
from seamline.advice.timing import Bound, Seconds, StepTime, step_time
from seamline.errors import InputError
from seamline.flags import check_flags, flag, spelled
from seamline.kernels.operands import PAGE_TOKENS
from seamline.planning.layout import Layout

MOST_OF_A_WORKLOAD = 1 << 30
LEAST_GROUP_ROWS = 512  # of a step, however many DP groups share the profile's `prefill_rows`
DRIVER_SHARE = 0.02  # of a GPU's memory, which the engine does not find free


@dataclass(frozen=True)
class Workload:
    input_len: int = flag(1024, "Tokens of each prompt.")
    output_len: int = flag(256, "Tokens of each completion.")
    concurrency: int = flag(16, "Requests that are open at any time, over all replicas.")

    def __post_init__(self) -> None:
        check_flags(self)
        for name, value in vars(self).items():
            if value > MOST_OF_A_WORKLOAD:
                raise InputError(f"{spelled(name)} cannot be {value}. Use at most {MOST_OF_A_WORKLOAD}.")

    @property
    def cached_tokens(self) -> int:
        return ceil((self.input_len + self.output_len) / PAGE_TOKENS) * PAGE_TOKENS


@dataclass(frozen=True)
class Limits:
    """The user's bounds on each DP group."""

    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    max_total_tokens: int | None = None

    def most_requests(self, tokens: int) -> int:
        """That can run at once, if each fills whole pages with so many tokens."""
        running = self.max_running_requests or MOST_OF_A_WORKLOAD
        return min(running, (self.max_total_tokens + PAGE_TOKENS - 1) // tokens) if self.max_total_tokens else running


@dataclass(frozen=True)
class Capacity:
    """How a layout takes a workload in."""

    running: int  # requests in one replica
    group_running: int  # and in its busiest DP group
    group_rows: int  # the most in one step there
    buffer_bytes: int
    bytes_per_rank: list[int]  # at the peak, for the ranks of one replica
    most_running: int  # in one DP group, if their caches took all the free memory


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    capacity: Capacity
    queued: int  # requests of one replica that wait for memory
    ttft_ms: float
    tpot_ms: float
    tokens_per_second: float  # of output, over all replicas
    seconds: Seconds  # of one request, from the time it runs

    @property
    def shares(self) -> list[tuple[Bound, float]]:
        """What holds it back, the worst first."""
        totals = dict.fromkeys((bound for _, bound in self.seconds), 0.0)
        for (_, bound), seconds in self.seconds.items():
            totals[bound] += seconds
        return [(bound, totals[bound] / sum(totals.values())) for bound in sorted(totals, key=lambda key: -totals[key])]


class Candidate:
    """One layout on one kind of hardware, ready for any workload."""

    def __init__(self, plan_cost: PlanCost, hardware: Hardware, limits: Limits, *, other_engine: bool = False) -> None:
        """An `other_engine`, whose published runs calibrate the model, is not held to Seamline's memory budget."""
        self._other_engine = other_engine
        self.layout, self.footprints = plan_cost.layout, footprints(plan_cost)
        self._plan_cost, self._hardware, self._limits = plan_cost, hardware, limits

    def capacity_for(self, workload: Workload) -> Capacity | None:
        """None only if the weights and one request do not fit, even in steps of a single page."""
        layout, hardware, limits = self.layout, self._hardware, self._limits
        tokens, reserved = workload.cached_tokens, hardware.reserved_bytes(layout.ranks)
        open_requests = ceil(workload.concurrency / layout.dp_size)
        wanted = min(ceil(open_requests / layout.attn_dp_size), limits.most_requests(tokens))
        rows = limits.chunked_prefill_size or max(LEAST_GROUP_ROWS, hardware.prefill_rows // layout.attn_dp_size)
        rows = rows if rows > 0 else wanted * workload.input_len
        # What each kind of device holds: all ranks, if they share one.
        ranks = Counter(self.footprints * layout.dp_size)
        devices = [ranks] if hardware.shared else [Counter([each]) for each in ranks]

        def room(device: Counter[Footprint], buffers: int) -> int:
            fixed = sum(count * (reserved + buffers + each.weight_bytes) for each, count in device.items())
            request = sum(count * each.request_bytes(tokens, rows) for each, count in device.items())
            fitting = max(0, (round(hardware.memory_gb * 1e9) - fixed) // max(1, request))
            return fitting if self._other_engine else min(fitting, self._budget(device, rows).most_requests(tokens))

        while True:
            fullest = Load(
                prefill_rows=min(rows, wanted * workload.input_len),
                prompt_tokens=workload.input_len,
                prefilling_groups=min(layout.attn_dp_size, open_requests),
            )
            buffers = buffer_bytes(self._plan_cost, fullest, hardware.activation_bytes)
            most_running = min(room(device, buffers) for device in devices)
            if running := min(wanted, most_running):
                peaks = [each.weight_bytes + running * each.request_bytes(tokens, rows) for each in self.footprints]
                replica_running = min(open_requests, running * layout.attn_dp_size)
                totals = [reserved + buffers + peak for peak in peaks]
                return Capacity(replica_running, running, rows, buffers, totals, most_running)
            if rows <= PAGE_TOKENS:
                return None
            rows = max(PAGE_TOKENS, rows // 4)

    def _budget(self, device: Counter[Footprint], rows: int) -> Budget:
        on_host = self._hardware.device == "cpu"
        available = round(self._hardware.memory_gb * 1e9 * (1 if on_host else 1 - DRIVER_SHARE))
        ranks = [footprint.as_reserved(rows) for footprint in device.elements()]
        return Budget.of(ranks, available, rows=rows, processes=len(ranks), on_host=on_host)

    def sample_steps(self, workload: Workload) -> dict[str, StepTime]:
        """A step of each pure kind, by its description, whether or not the layout fits."""
        capacity = self.capacity_for(workload)
        decoding = _decoding(
            workload, self.layout, *((capacity.running, capacity.group_running) if capacity else (1, 1))
        )
        prefilling = Load(prefill_rows=workload.input_len, prompt_tokens=workload.input_len)
        loads = {"A decode step": decoding, "One prompt's prefill": prefilling}
        return {name: step_time(self._plan_cost, load, self._hardware) for name, load in loads.items()}

    def estimate(self, workload: Workload) -> Estimate | None:
        if not (capacity := self.capacity_for(workload)):
            return None
        layout, running = self.layout, capacity.running
        tokens = max(1, workload.output_len - 1)  # the first comes with the prefill

        # A burst is dealt over the replicas.
        # Where bursts would take more rounds than there are, requests pile up, and so the bursts grow.
        arriving = (running * layout.dp_size) ** self._hardware.burst / layout.dp_size
        burst = _Burst(max(1, arriving), workload, layout, capacity)
        while burst.requests < running and burst.rounds * (running / burst.requests - 1) > tokens:
            burst = _Burst(min(running, 2 * burst.requests), workload, layout, capacity)
        mixed_rounds = burst.rounds * running / burst.requests
        shared_rounds = min(tokens, mixed_rounds - burst.rounds)  # in which one request decodes beside a prefill

        microbatches = min(layout.pp_size, capacity.group_running)
        decoding = _decoding(workload, layout, running, capacity.group_running)
        mixing = replace(
            decoding,
            decodes=decoding.decodes * shared_rounds / mixed_rounds,
            prefill_rows=burst.group_rows / burst.chunks,
            prompt_tokens=workload.input_len,
            prefilling_groups=burst.groups,
        )
        decode, mixed = (step_time(self._plan_cost, load, self._hardware) for load in (decoding, mixing))
        chunks = burst.chunks / burst.rounds  # in flight together, one behind another
        decode_round = max(decode.total, microbatches * decode.slowest_part)
        mixed_round = max(
            mixed.total + (chunks - 1) * mixed.slowest_part,
            chunks * mixed.slowest_part + (microbatches - chunks) * decode.slowest_part,
        )

        decode_rounds = (tokens - shared_rounds) if workload.output_len > 1 else 0
        life = mixed_rounds * mixed_round + decode_rounds * decode_round
        tpot = (shared_rounds * mixed_round + (tokens - shared_rounds) * decode_round) / tokens
        open_requests = ceil(workload.concurrency / layout.dp_size)
        latency = life * open_requests / running  # by Little's law
        ttft = latency - tpot * (workload.output_len - 1)
        seconds = _spent([(decode, decode_rounds, microbatches), (mixed, mixed_rounds, chunks)], layout, life)
        throughput = workload.concurrency * workload.output_len / latency
        return Estimate(layout, capacity, open_requests - running, 1e3 * ttft, 1e3 * tpot, throughput, seconds)


def _decoding(workload: Workload, layout: Layout, running: int, group_running: int) -> Load:
    """Halfway through the completions. A pipeline has a microbatch for each part, if there are requests enough."""
    context = workload.input_len + workload.output_len / 2
    return Load(max(1, group_running / layout.pp_size), context, running / group_running)


class _Burst:
    """Requests that arrive together, dealt over the DP groups."""

    def __init__(self, requests: float, workload: Workload, layout: Layout, capacity: Capacity) -> None:
        self.requests, self.groups = requests, min(requests, layout.attn_dp_size)
        self.group_rows = requests / self.groups * workload.input_len
        self.chunks = ceil(self.group_rows / capacity.group_rows)
        self.rounds = ceil(self.chunks / layout.pp_size)


def _spent(rounds: list[tuple[StepTime, float, float]], layout: Layout, life: float) -> Seconds:
    """How a pipeline part spends `life` on average, given each kind of round, how many, and the steps in each."""
    seconds: Seconds = defaultdict(float)
    for step, count, steps in rounds:
        for key, value in step.seconds.items():
            seconds[key] += value * count * steps / layout.pp_size
    if layout.pp_size > 1:
        seconds["idle", Bound.BUBBLES] = max(0.0, life - sum(seconds.values()))
    return seconds
