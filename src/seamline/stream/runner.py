"""Runs descriptors on one rank: traces each kind of step once, then only fills the tables and replays."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from seamline.kernels.backend import Backend
from seamline.kernels.operands import Rows
from seamline.kernels.program import OneByOne, Op, Program
from seamline.kernels.sampling import Drawn
from seamline.planning.layout import Batch
from seamline.planning.plan import Plan
from seamline.stream.buckets import Bucket, bucket_of, is_plain
from seamline.stream.capture import Capture
from seamline.stream.descriptor import Descriptor, Reply
from seamline.stream.homes import Homes, batch_of, find_homes
from seamline.stream.microbatch import Lane, Microbatch
from seamline.stream.residual import ResidualStream
from seamline.stream.stage import LoadedStage
from seamline.stream.tables import Chunk
from seamline.transport.interface import Transport

Answers = list[tuple[int, Reply]]
_Sampling = list[tuple[list[int], Callable[[], list[Drawn]]]]  # places in the answer, and how to read their draws


class _Shape(NamedTuple):
    """All that a lane's trace depends on."""

    batch: Batch
    taps: bool
    bucket: Bucket | None


@dataclass(frozen=True)
class _Recording:
    """The programs of one kind of step: a body over all its lanes, and on the last part a head for each lane."""

    lanes: list[Lane]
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
        fullest: Bucket | None = None,
        graph: Callable[[Sequence[Op]], Program] | None = None,
    ) -> None:
        """With a `fullest` bucket steps are padded, and `graph` makes the programs of the plain ones."""
        self._fullest, self._graph = fullest, graph
        self._plan, self._rank, self._loaded = plan, rank, loaded
        self._backend, self._transport, self._replay = backend, transport, replay
        layout = plan.layout
        self._layers = plan.stages[Batch.WHOLE][-1].declaration.layer
        self._group = rank % layout.tp_size // layout.dp_group_ranks
        halves = layout.lanes
        self._lanes = [new_lane(half) for half in range(halves)]
        self._pausing_lanes = [new_lane(2 + half) for half in range(halves)]
        self._captures = {lane.number: Capture(rank % layout.tp_size) for lane in self._lanes + self._pausing_lanes}
        self._padded_lanes: dict[tuple[int, Bucket], Lane] = {}
        self._traces: dict[tuple[int, _Shape], _Trace] = {}
        self._recordings: dict[tuple[_Shape, tuple[int, int] | None, bool], _Recording] = {}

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
        shape = _Shape(batch, taps, bucket_of(descriptor, all_homes) if self._fullest else None)
        graphed = bool(self._graph) and is_plain(descriptor, layout)
        key = (shape, descriptor.layers, graphed)
        if key not in self._recordings:
            self._recordings[key] = self._record(lanes, shape, graphed, first, stop)
        recording = self._recordings[key]
        lanes = recording.lanes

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
            sampling: _Sampling = []
            for lane, homes, (head, logits) in zip(lanes, all_homes, recording.heads, strict=False):
                sampling += yield from self._sample(lane, homes, batch, head, logits)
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

    def _record(self, lanes: Sequence[Lane], shape: _Shape, graphed: bool, first: int, stop: int) -> _Recording:
        """Two-batch overlap is the lanes' pieces taken in turn, and a split prefill is some layers' pieces."""
        for lane in lanes:
            if self._fullest and (lane.number, self._fullest) not in self._padded_lanes:
                # Buffers cannot grow, so the fullest step takes its own first, and the others fit into them.
                self._trace(self._pad(lane, self._fullest), _Shape(Batch.WHOLE, False, self._fullest))
        lanes = [self._pad(lane, shape.bucket) if shape.bucket else lane for lane in lanes]
        traces = [self._trace(lane, shape) for lane in lanes]
        layers = range(first, stop + (stop >= self._layers))  # the last run settles the stream before the head
        turns = zip(*(trace.pieces(layers) for trace in traces), strict=True)
        body = [op for turn in turns for piece in turn for op in piece]
        program = self._graph if self._graph and graphed else self._backend.program if self._replay else OneByOne
        heads = [(program(trace.head), trace.logits) for trace in traces if trace.logits]
        return _Recording(lanes, program(body), heads)

    def _pad(self, lane: Lane, bucket: Bucket) -> Lane:
        """A lane runs one step at a time, so its buckets have tables of their own but share its buffers."""
        key = (lane.number, bucket)
        if key not in self._padded_lanes:
            rows, selected, device = lane.all_rows, lane.selected_rows, self._backend.device
            self._padded_lanes[key] = replace(
                lane, all_rows=rows.padded(bucket, device), selected_rows=selected.padded(bucket, device)
            )
        return self._padded_lanes[key]

    def _trace(self, lane: Lane, shape: _Shape) -> _Trace:
        key, (batch, taps, _) = (lane.number, shape), shape
        if key not in self._traces:
            plan, stages = self._plan, self._plan.stages[batch]
            step = Microbatch(plan.layout, self._rank, batch, lane, self._backend, self._transport, plan.grains)
            stream = ResidualStream(stages, self._loaded, step, self._captures[lane.number] if taps else None)
            logits = stream.trace()
            end = len(step.ops) if stream.head_start is None else stream.head_start
            starts = [(stage.declaration.layer, at) for stage, at in zip(stages, stream.stage_starts, strict=True)]
            self._traces[key] = _Trace(step.ops[:end], starts, step.turns, step.ops[end:], logits)
        return self._traces[key]
