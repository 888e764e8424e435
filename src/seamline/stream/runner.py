"""Runs descriptors on one rank: traces each kind of step once, then only fills the tables and replays."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from seamline.kernels.interface import Backend, Op, Program, Rows
from seamline.kernels.reference import OneByOne
from seamline.planning.layout import Batch
from seamline.planning.plan import Plan
from seamline.stream.capture import Capture
from seamline.stream.descriptor import Descriptor, Reply
from seamline.stream.homes import Homes, batch_of, find_homes
from seamline.stream.microbatch import Lane, Microbatch
from seamline.stream.residual import ResidualStream
from seamline.stream.stage import LoadedStage
from seamline.stream.tables import Chunk
from seamline.transport.interface import Transport

Answers = list[tuple[int, Reply]]


@dataclass(frozen=True)
class _Recording:
    """The programs of one kind of step: a body over all its lanes, and on the last part a head for each lane."""

    body: Program
    heads: list[tuple[Program, Rows]]


@dataclass(frozen=True)
class _Trace:
    body: list[Op]
    stages: list[tuple[int, int]]  # each one's layer, and where it starts in the body
    turns: list[int]
    head: list[Op]
    logits: Rows | None

    def pieces(self, layers: range) -> list[list[Op]]:
        """Those layers' ops, cut only where an exchange is in flight, so that another lane's piece can hide it."""
        start, stop = (
            next((at for layer, at in self.stages if layer >= edge), len(self.body))
            for edge in (layers.start, layers.stop)
        )
        cuts = [start, *(at for at in self.turns if start < at < stop), stop]
        return [self.body[cut:next_cut] for cut, next_cut in pairwise(cuts)]


class Runner:
    def __init__(
        self,
        plan: Plan,
        rank: int,
        loaded: Mapping[int, LoadedStage],
        backend: Backend,
        transport: Transport,
        new_lane: Callable[[int], Lane],
        replay: bool,
    ) -> None:
        self._plan, self._rank, self._loaded = plan, rank, loaded
        self._backend, self._transport, self._replay = backend, transport, replay
        layout = plan.layout
        self._layers = plan.stages[Batch.WHOLE][-1].declaration.layer
        self._group = rank % layout.tp_size // layout.dp_group_ranks
        halves = layout.lanes
        self._lanes = [new_lane(half) for half in range(halves)]
        self._pausing_lanes = [new_lane(2 + half) for half in range(halves)]
        self._captures = {lane.number: Capture(rank % layout.tp_size) for lane in self._lanes + self._pausing_lanes}
        self._traces: dict[tuple[int, Batch, bool], _Trace] = {}
        self._recordings: dict[tuple[Batch, tuple[int, int] | None, bool], _Recording] = {}

    def step(self, descriptor: Descriptor) -> Generator[None, None, Answers]:
        """Yields while an op waits for a rank of this process. Returns the replies whose home is this rank."""
        layout = self._plan.layout
        lanes = self._pausing_lanes if descriptor.layers else self._lanes
        all_homes = find_homes(descriptor.groups, layout, len(lanes))
        batch = batch_of(descriptor.groups[self._group], layout)
        first, stop = descriptor.layers or (0, self._layers)
        if first == 0 and not self._replay:
            self._traces = {key: trace for key, trace in self._traces.items() if key[0] // 2 != lanes[0].number // 2}
            self._recordings.clear()
        taps = any(segment.taps for segment in descriptor.groups[self._group])
        key = (batch, descriptor.layers, taps)
        if key not in self._recordings:
            self._recordings[key] = self._record(lanes, batch, taps, first, stop)
        recording = self._recordings[key]

        for lane, homes in zip(lanes, all_homes, strict=True):
            lane.all_rows.fill(homes)
            if taps and first == 0:
                self._captures[lane.number].begin(homes)
            if lane.audit and first == 0:
                lane.audit.expect_body(batch)
        while not recording.body.run():
            yield
        answers: Answers = []
        if stop >= self._layers:
            for lane in lanes:
                if taps:
                    answers += self._captures[lane.number].answers
                if lane.audit:
                    lane.audit.finished()
            for lane, homes, (head, logits) in zip(lanes, all_homes, recording.heads, strict=False):
                answers += yield from self._answer(lane, homes, batch, head, logits)
        return answers

    def _answer(
        self, lane: Lane, homes: Homes, batch: Batch, head: Program, logits: Rows
    ) -> Generator[None, None, Answers]:
        answers: Answers = []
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
                drawn = self._backend.sample(logits.data, [entry.draw for entry in own])
                answers += zip((entry.answer for entry in own), drawn, strict=True)
        return answers

    def _record(self, lanes: Sequence[Lane], batch: Batch, taps: bool, first: int, stop: int) -> _Recording:
        """Two-batch overlap is the lanes' pieces taken in turn, and a split prefill is some layers' pieces."""
        traces = [self._trace(lane, batch, taps) for lane in lanes]
        layers = range(first, stop + (stop >= self._layers))  # the last run settles the stream before the head
        turns = zip(*(trace.pieces(layers) for trace in traces), strict=True)
        body = [op for turn in turns for piece in turn for op in piece]
        program = self._backend.program if self._replay else OneByOne
        return _Recording(program(body), [(program(trace.head), trace.logits) for trace in traces if trace.logits])

    def _trace(self, lane: Lane, batch: Batch, taps: bool) -> _Trace:
        key = (lane.number, batch, taps)
        if key not in self._traces:
            plan, stages = self._plan, self._plan.stages[batch]
            step = Microbatch(plan.layout, self._rank, batch, lane, self._backend, self._transport, plan.grains)
            stream = ResidualStream(stages, self._loaded, step, self._captures[lane.number] if taps else None)
            logits = stream.trace()
            end = len(step.ops) if stream.head_start is None else stream.head_start
            starts = [(stage.declaration.layer, at) for stage, at in zip(stages, stream.stage_starts, strict=True)]
            self._traces[key] = _Trace(step.ops[:end], starts, step.turns, step.ops[end:], logits)
        return self._traces[key]
