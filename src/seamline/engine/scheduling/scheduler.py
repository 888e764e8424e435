"""Continuous batching for one replica: turns its DP groups' requests into step descriptors. It knows no model."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seamline.engine.requests.request import Request
from seamline.engine.scheduling.dp_group import DPGroup, Work
from seamline.executor.descriptor import Reply, StepDescriptor

OVERLOAD_REQUESTS = 4  # a cached prefix is worth joining a group with this many requests more than the least loaded


@dataclass(frozen=True)
class StepLimits:
    rows: int  # the most in one step of one DP group
    microbatches: int = 1  # the most steps in flight
    layer_runs: Sequence[tuple[int, int]] = ()  # if any, a prefill pauses between them


class _ScheduledStep(NamedTuple):
    work: list[Work]  # for each DP group
    draft: bool = False


class Scheduler:
    def __init__(self, groups: Sequence[DPGroup], limits: StepLimits) -> None:
        self.groups = groups
        self.in_flight: deque[_ScheduledStep | None] = deque()  # None for a run of layers that answers nothing
        self._limits = limits
        self._paused: list[Work] = []
        self._layers_left: deque[tuple[int, int]] = deque()  # of the paused prefill
        self._decode_is_due = False

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < self._limits.microbatches

    def next_step(self) -> StepDescriptor | None:
        """The step to submit now, if there is room and work for one."""
        if not self.has_room:
            return None
        if descriptor := self._send([group.drafts(self._limits.rows) for group in self.groups], draft=True):
            return descriptor
        if self._limits.layer_runs:
            return self._next_split_step()
        step = self._decodes()
        for group, work in zip(self.groups, step, strict=True):
            work += group.prefills(self._limits.rows - sum(len(segment.tokens) for _, segment in work))
        return self._send(step)

    def complete(self, answers: Sequence[Reply]) -> None:
        """Take the answers of the oldest step in flight."""
        step = self.in_flight.popleft()
        if step is None:
            return
        start = 0
        for group, work in zip(self.groups, step.work, strict=True):
            complete = group.complete_draft if step.draft else group.complete
            for run, segment in work:
                end = start + segment.replies
                complete(run, segment, answers[start:end])
                start = end

    def _next_split_step(self) -> StepDescriptor | None:
        """Decodes and runs of a prefill's layers take turns, while there are both."""
        if self._decode_is_due and (descriptor := self._send(self._decodes())):
            self._decode_is_due = False
            return descriptor
        if not self._layers_left:
            self._paused = [group.prefills(self._limits.rows) for group in self.groups]
            if not any(self._paused):
                return self._send(self._decodes())
            self._layers_left.extend(self._limits.layer_runs)
        self._decode_is_due = True
        layers = self._layers_left.popleft()
        self.in_flight.append(None if self._layers_left else _ScheduledStep(self._paused))
        return _describe(self._paused, layers)

    def _decodes(self) -> list[Work]:
        return [group.decodes(self._limits.rows, self._limits.microbatches) for group in self.groups]

    def _send(self, step: list[Work], draft: bool = False) -> StepDescriptor | None:
        if not any(step):
            return None
        self.in_flight.append(_ScheduledStep(step, draft))
        return _describe(step, None, draft)


def route(request: Request, groups: Sequence[DPGroup]) -> DPGroup:
    """The group that holds most of its prefix, among those not overloaded; of equals, the least loaded."""
    if len(groups) == 1:
        return groups[0]
    most = min(group.load for group in groups) + OVERLOAD_REQUESTS
    return max(
        (group for group in groups if group.load <= most),
        key=lambda group: (group.pool.cached(request.keys, request.first_needed), -group.load),
    )


def _describe(step: list[Work], layers: tuple[int, int] | None, draft: bool = False) -> StepDescriptor:
    return StepDescriptor([[segment for _, segment in work] for work in step], layers, draft)
