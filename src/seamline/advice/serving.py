"""From the times of single steps to what users see: time to first token, time per token and throughput.

As many requests run as memory allows, and the rest queue. Running requests arrive in bursts. A burst's prompts are cut
into chunks, each of which shares a step with the decodes of the others, and slows them down. In a *round*, every
decoding request gets one token: that is one step, or one for each microbatch of a pipeline.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import ceil

from seamline.advice.capacity import Capacity, CapacityModel
from seamline.advice.hardware import Hardware
from seamline.advice.plan_cost import PlanCost
from seamline.advice.step_load import StepLoad
from seamline.advice.timing import Bottleneck, Breakdown, StepTime, step_time
from seamline.advice.workload import SchedulerLimits, Workload
from seamline.planning.layout import Layout


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    capacity: Capacity
    queued: int  # requests of one replica that wait for memory
    ttft_ms: float
    tpot_ms: float
    tokens_per_second: float  # of output, over all replicas
    seconds: Breakdown  # of one request, from the time it runs

    @property
    def time_shares(self) -> list[tuple[Bottleneck, float]]:
        """Each bottleneck's share of a request's time, the largest first."""
        totals: defaultdict[Bottleneck, float] = defaultdict(float)
        for (_, bottleneck), seconds in self.seconds.items():
            totals[bottleneck] += seconds
        total = sum(totals.values())
        largest_first = sorted(totals.items(), key=lambda item: -item[1])
        return [(bottleneck, seconds / total) for bottleneck, seconds in largest_first]


class Candidate:
    """One layout on one kind of hardware, which can be estimated for any workload."""

    def __init__(
        self, plan_cost: PlanCost, hardware: Hardware, limits: SchedulerLimits, *, other_engine: bool = False
    ) -> None:
        self.layout = plan_cost.layout
        self.capacity_model = CapacityModel(plan_cost, hardware, limits, other_engine)
        self._plan_cost = plan_cost
        self._hardware = hardware

    def capacity_for(self, workload: Workload) -> Capacity | None:
        return self.capacity_model.fit(workload)

    def sample_steps(self, workload: Workload) -> dict[str, StepTime]:
        """A pure decode step and a pure prefill, by their descriptions, whether or not the layout fits."""
        capacity = self.capacity_for(workload)
        running, group_running = (capacity.running, capacity.group_running) if capacity else (1, 1)
        decode = self._decode_load(workload, running, group_running)
        prefill = StepLoad(prefill_rows=workload.input_len, prompt_tokens=workload.input_len)
        return {"A decode step": self._time(decode), "One prompt's prefill": self._time(prefill)}

    def estimate(self, workload: Workload) -> Estimate | None:
        """None if the layout does not fit."""
        capacity = self.capacity_for(workload)
        if not capacity:
            return None
        layout, running = self.layout, capacity.running
        decoded_tokens = max(1, workload.output_len - 1)  # the first comes with the prefill

        # While one request runs, all others are replaced once. Their bursts make rounds that mix prefill and decode.
        burst = self._burst(workload, capacity, decoded_tokens)
        mixed_rounds = burst.rounds * running / burst.requests
        shared_rounds = min(decoded_tokens, mixed_rounds - burst.rounds)  # in which it decodes beside others' prefills
        decode_rounds = decoded_tokens - shared_rounds if workload.output_len > 1 else 0

        decode_load = self._decode_load(workload, running, capacity.group_running)
        mixed_load = replace(
            decode_load,
            decodes=decode_load.decodes * shared_rounds / mixed_rounds,
            prefill_rows=burst.group_rows / burst.chunks,
            prompt_tokens=workload.input_len,
            prefilling_groups=burst.groups,
        )
        decode_step = self._time(decode_load)
        mixed_step = self._time(mixed_load)

        # In a pipeline, a round takes as long as a step through all parts, or as its slowest part takes for all steps.
        microbatches = min(layout.pp_size, capacity.group_running)
        chunks = burst.chunks / burst.rounds  # in flight together, one behind another
        decode_round_seconds = max(decode_step.total, microbatches * decode_step.slowest_part)
        mixed_round_seconds = max(
            mixed_step.total + (chunks - 1) * mixed_step.slowest_part,
            chunks * mixed_step.slowest_part + (microbatches - chunks) * decode_step.slowest_part,
        )

        running_seconds = mixed_rounds * mixed_round_seconds + decode_rounds * decode_round_seconds
        open_requests = ceil(workload.concurrency / layout.dp_size)
        latency = running_seconds * open_requests / running  # by Little's law
        decoding_seconds = shared_rounds * mixed_round_seconds + (decoded_tokens - shared_rounds) * decode_round_seconds
        tpot = decoding_seconds / decoded_tokens
        ttft = latency - tpot * (workload.output_len - 1)
        throughput = workload.concurrency * workload.output_len / latency

        steps = [(decode_step, decode_rounds * microbatches), (mixed_step, mixed_rounds * chunks)]
        seconds = _breakdown(steps, layout.pp_size, running_seconds)
        return Estimate(layout, capacity, open_requests - running, 1e3 * ttft, 1e3 * tpot, throughput, seconds)

    def _burst(self, workload: Workload, capacity: Capacity, decoded_tokens: int) -> "_Burst":
        layout, running = self.layout, capacity.running
        arriving = (running * layout.dp_size) ** self._hardware.burst / layout.dp_size  # dealt over the replicas
        burst = _Burst(max(1, arriving), workload, layout, capacity)
        # Where bursts would take more rounds than there are, requests pile up, and so the bursts grow.
        while burst.requests < running and burst.rounds * (running / burst.requests - 1) > decoded_tokens:
            burst = _Burst(min(running, 2 * burst.requests), workload, layout, capacity)
        return burst

    def _decode_load(self, workload: Workload, running: int, group_running: int) -> StepLoad:
        """Halfway through the completions. A pipeline has a microbatch for each part, if there are requests enough."""
        return StepLoad(
            decodes=max(1, group_running / self.layout.pp_size),
            context=workload.input_len + workload.output_len / 2,
            decoding_groups=running / group_running,
        )

    def _time(self, load: StepLoad) -> StepTime:
        return step_time(self._plan_cost, load, self._hardware)


class _Burst:
    """Requests that arrive together, dealt over the DP groups."""

    def __init__(self, requests: float, workload: Workload, layout: Layout, capacity: Capacity) -> None:
        self.requests = requests
        self.groups = min(requests, layout.attn_dp_size)
        self.group_rows = requests / self.groups * workload.input_len
        self.chunks = ceil(self.group_rows / capacity.group_rows)
        self.rounds = ceil(self.chunks / layout.pp_size)


def _breakdown(steps: list[tuple[StepTime, float]], pipeline_parts: int, running_seconds: float) -> Breakdown:
    """How a pipeline part spends a request's `running_seconds` on average, given each kind of step and how many."""
    seconds: Breakdown = defaultdict(float)
    for step, count in steps:
        for key, value in step.seconds.items():
            seconds[key] += value * count / pipeline_parts
    if pipeline_parts > 1:
        seconds["idle", Bottleneck.BUBBLES] = max(0.0, running_seconds - sum(seconds.values()))
    return seconds
