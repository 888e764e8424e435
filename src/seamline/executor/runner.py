"""Runs descriptors on one rank: fills the tables, replays the step's recording, and gathers the replies."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch

from seamline.executor.descriptor import Reply, StepDescriptor
from seamline.executor.homes import Homes, batch_of, find_homes
from seamline.executor.recorder import Recorder, Recording
from seamline.executor.tables import Chunk
from seamline.executor.taps import tapping_of
from seamline.executor.tracer import Lane
from seamline.kernels.operands import Rows
from seamline.kernels.program import Program
from seamline.kernels.sampling import SampleResult
from seamline.planning.layout import Batch

Answers = list[tuple[int, Reply]]
RunStep = Callable[[StepDescriptor], Generator[None, None, Answers]]
_Sampling = list[
    tuple[list[int], Callable[[], list[SampleResult]]]
]  # places in the answer, and how to read their draws


class ModelRunner:
    def __init__(self, recorder: Recorder, states: Sequence[torch.Tensor]) -> None:
        """`states` are all that requests carry beside their pages. The first axis of each is the slot."""
        self._recorder, self._plan, self._backend = recorder, recorder.plan, recorder.backend
        self._within = recorder.rank % self._plan.layout.tp_size
        self._group = self._within // self._plan.layout.dp_group_ranks
        # NumPy copies on this thread. PyTorch would wake threads of its own, which then spin against the kernels'.
        slots = [state.view(len(state), -1).view(torch.uint8) for state in states if state.numel()]
        self._states: list[Any] = [state.numpy() if state.is_cpu else state for state in slots]

    def step(self, descriptor: StepDescriptor) -> Generator[None, None, Answers]:
        """Yields while an op waits for a rank of this process. Returns this rank's replies, with their places."""
        layout, segments = self._plan.layout, descriptor.groups[self._group]
        all_homes, running = find_homes(descriptor.groups, layout, layout.lanes), self._plan.running(descriptor.layers)
        batch, tapping = batch_of(segments, layout), tapping_of(segments)
        recording = self._recorder.recording(descriptor, all_homes, batch, tapping)
        begins, stateful = 0 in running, segments if self._states else ()

        for segment in stateful:
            if begins and segment.restore is not None:
                self._copy_state(segment.restore, segment.state)
        for lane, homes in zip(recording.lanes, all_homes, strict=True):
            lane.all_rows.fill(homes)
            if begins and tapping:
                lane.taps.begin(homes, self._within, layout.residual_span(batch))
            if begins and lane.audit:
                lane.audit.expect_body(batch)
        while not recording.body.run():
            yield
        if self._plan.layers not in running:
            return []

        answers = yield from self._draw(recording, all_homes, batch)
        for lane in recording.lanes if tapping else ():
            answers += lane.taps.answers
        for segment in stateful:
            if segment.save is not None:
                self._copy_state(segment.state, segment.save)
        return answers

    def _draw(self, recording: Recording, all_homes: Sequence[Homes], batch: Batch) -> Generator[None, None, Answers]:
        for lane in recording.lanes:
            if lane.audit:
                lane.audit.finished()
        sampling: _Sampling = []
        for lane, homes, (head, logits) in zip(recording.lanes, all_homes, recording.heads, strict=False):
            sampling += yield from self._sample(lane, homes, batch, head, logits)
        answers: Answers = []
        for places, read in sampling:  # only now does the host wait for a device
            answers += zip(places, read(), strict=True)
        return answers

    def _sample(
        self, lane: Lane, homes: Homes, batch: Batch, head: Program, logits: Rows
    ) -> Generator[None, None, _Sampling]:
        sampling: _Sampling = []
        rank, size = lane.selected_rows.rank, lane.selected_rows.chunk_rows
        for start in range(0, len(homes.wanted), size):
            chunk = Chunk(homes, homes.wanted[start : start + size])
            lane.selected_rows.fill(chunk)
            if lane.audit:
                lane.audit.expect_head(batch)
            while not head.run():
                yield
            if lane.audit:
                lane.audit.finished()
            if own := chunk.wanted[chunk.edges[rank] : chunk.edges[rank + 1]]:
                read = self._backend.start_sampling(logits.data, [entry.draw for entry in own])
                sampling.append(([entry.answer for entry in own], read))
        return sampling

    def _copy_state(self, source: int, target: int) -> None:
        for state in self._states:
            state[target] = state[source]
