"""How the engine divides a memory between weights, buffers, cache and recurrent state.

The start sizes its caches by this, and advice keeps within it, so that a launch line runs as it was costed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from seamline.executor.buckets import padded_rows
from seamline.loading.counting import Stack
from seamline.planning.layout import Layout
from seamline.planning.numerics import Numerics

PROCESS_BYTES = 350_000_000  # Python, PyTorch and a step's buffers
DEVICE_PROCESS_BYTES = 1_500_000_000  # on a device: its context, the collectives' buffers and the logits
CACHE_SHARE = 0.5  # of the memory that the weights leave; on a CPU it is only touched as requests fill it
STATE_SHARE, SNAPSHOT_SHARE = 0.25, 0.125  # likewise, for the recurrent state of requests and of prefixes


@dataclass(frozen=True)
class RankMemory:
    weight_bytes: int
    cache_bytes_per_token: int
    state_bytes_per_request: int
    step_bytes_per_row: int = 0  # an estimate of the buffers, for each row that a DP group's step may have

    def __add__(self, other: "RankMemory") -> "RankMemory":
        return RankMemory(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Budget:
    """Of one memory, summed over the ranks that share it."""

    weight_bytes: int
    cache_bytes_per_token: int
    state_bytes_per_request: int
    free_bytes: int  # beside the weights, the buffers, the processes and one request's state

    @classmethod
    def of(
        cls, ranks: Sequence[RankMemory], available_bytes: int, *, rows: int, processes: int, on_host: bool
    ) -> "Budget":
        weights = sum(rank.weight_bytes for rank in ranks)
        cache = sum(rank.cache_bytes_per_token for rank in ranks)
        state = sum(rank.state_bytes_per_request for rank in ranks)
        if on_host:
            overhead = processes * PROCESS_BYTES
        else:
            buffers = padded_rows(rows) * sum(rank.step_bytes_per_row for rank in ranks)
            overhead = processes * DEVICE_PROCESS_BYTES + buffers
        return cls(weights, cache, state, available_bytes - weights - overhead - state)

    def state_slots(self, cache_bytes: int = 0) -> int:
        """How many requests can have their recurrent state, beside a cache of that size."""
        # Where every layer has a ring, pages hold nothing.
        share = STATE_SHARE if self.cache_bytes_per_token else STATE_SHARE + CACHE_SHARE
        room = min(int(self.free_bytes * share), self.free_bytes - cache_bytes)
        return 1 + room // max(self.state_bytes_per_request, 1)

    def most_requests(self, tokens: int) -> int:
        """Of so many tokens each, if `--max-total-tokens` gave their cache all that it can have."""
        request_bytes = tokens * self.cache_bytes_per_token + self.state_bytes_per_request
        by_memory = (self.free_bytes + self.state_bytes_per_request) // max(request_bytes, 1)
        return max(0, min(by_memory, self.state_slots()))


def step_bytes_per_row(stacks: Iterable[Stack], layout: Layout, numerics: Numerics) -> int:
    """Each kind of projection has a buffer on either side, which all layers share. Experts meet every group's rows."""
    kinds = set(stacks)
    own = sum(stack.members * (stack.inputs + stack.outputs) for stack in kinds if not stack.choice)
    routed = sum(stack.inputs + stack.choice[0] * stack.outputs for stack in kinds if stack.choice)
    groups = layout.attn_dp_size if layout.dwdp_size == 1 else 1
    return (8 if numerics.exact else 4) * (own + routed * groups)
