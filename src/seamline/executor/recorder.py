"""Traces each kind of step once on one rank, and keeps the programs that replay it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from seamline.executor.buckets import Bucket, bucket_of, is_plain
from seamline.executor.descriptor import StepDescriptor
from seamline.executor.homes import Homes
from seamline.executor.residual import ResidualStream
from seamline.executor.stage import LoadedStage
from seamline.executor.taps import Tapping
from seamline.executor.tracer import Lane, Tracer
from seamline.kernels.backend import Backend
from seamline.kernels.operands import Rows
from seamline.kernels.program import OneByOne, Op, Program
from seamline.planning.layout import Batch
from seamline.planning.plan import Plan
from seamline.transport.interface import Transport


@dataclass(frozen=True)
class Recording:
    """The programs of one kind of step: a body over all its lanes, and on the last part a head for each lane."""

    lanes: list[Lane]
    body: Program
    heads: list[tuple[Program, Rows]]


class _Shape(NamedTuple):
    """All that a lane's trace depends on."""

    batch: Batch
    tapping: Tapping
    bucket: Bucket | None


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


class Recorder:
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
        self.plan, self.rank, self.backend = plan, rank, backend
        self._loaded, self._transport = loaded, transport
        self._replay, self._fullest, self._graph = replay, fullest, graph
        self._lanes = [new_lane(half) for half in range(plan.layout.lanes)]
        self._pausing_lanes = [new_lane(2 + half) for half in range(plan.layout.lanes)]  # for a split prefill
        self._padded_lanes: dict[tuple[int, Bucket], Lane] = {}
        self._traces: dict[tuple[int, _Shape], _Trace] = {}
        self._recordings: dict[tuple[_Shape, tuple[int, int] | None, bool], Recording] = {}

    def recording(
        self, descriptor: StepDescriptor, all_homes: Sequence[Homes], batch: Batch, tapping: Tapping
    ) -> Recording:
        """For a step in which this rank's DP group has that kind of batch, and needs that tapping."""
        lanes = self._pausing_lanes if descriptor.layers else self._lanes
        if not self._replay and 0 in self.plan.running(descriptor.layers):
            numbers = {lane.number for lane in lanes}
            self._traces = {key: trace for key, trace in self._traces.items() if key[0] not in numbers}
            self._recordings.clear()
        shape = _Shape(batch, tapping, bucket_of(descriptor, all_homes) if self._fullest else None)
        graphed = bool(self._graph) and is_plain(descriptor, self.plan.layout)
        key = (shape, descriptor.layers, graphed)
        if key not in self._recordings:
            self._recordings[key] = self._record(lanes, shape, graphed, self.plan.running(descriptor.layers))
        return self._recordings[key]

    def _record(self, lanes: Sequence[Lane], shape: _Shape, graphed: bool, layers: range) -> Recording:
        """Two-batch overlap is the lanes' pieces taken in turn, and a split prefill is some layers' pieces."""
        for lane in lanes:
            if self._fullest and (lane.number, self._fullest) not in self._padded_lanes:
                # Buffers cannot grow, so the fullest step takes its own first, and the others fit into them.
                self._trace(self._pad(lane, self._fullest), _Shape(Batch.WHOLE, Tapping.NONE, self._fullest))
        lanes = [self._pad(lane, shape.bucket) if shape.bucket else lane for lane in lanes]
        traces = [self._trace(lane, shape) for lane in lanes]
        turns = zip(*(trace.pieces(layers) for trace in traces), strict=True)
        body = [op for turn in turns for piece in turn for op in piece]
        program = self._graph if self._graph and graphed else self.backend.program if self._replay else OneByOne
        heads = [(program(trace.head), trace.logits) for trace in traces if trace.logits]
        return Recording(lanes, program(body), heads)

    def _pad(self, lane: Lane, bucket: Bucket) -> Lane:
        """A lane runs one step at a time, so its buckets have tables of their own but share its buffers."""
        key = (lane.number, bucket)
        if key not in self._padded_lanes:
            rows, selected, device = lane.all_rows, lane.selected_rows, self.backend.device
            self._padded_lanes[key] = replace(
                lane, all_rows=rows.padded(bucket, device), selected_rows=selected.padded(bucket, device)
            )
        return self._padded_lanes[key]

    def _trace(self, lane: Lane, shape: _Shape) -> _Trace:
        key, (batch, tapping, _) = (lane.number, shape), shape
        if key not in self._traces:
            plan, stages = self.plan, self.plan.stages[batch]
            tracer = Tracer(
                plan.layout, plan.numerics, self.rank, batch, lane, self.backend, self._transport, plan.grains
            )
            stream = ResidualStream(stages, self._loaded, tracer, tapping)
            logits = stream.trace()
            end = len(tracer.ops) if stream.head_start is None else stream.head_start
            starts = [(stage.declaration.layer, at) for stage, at in zip(stages, stream.stage_starts, strict=True)]
            self._traces[key] = _Trace(tracer.ops[:end], starts, tracer.turns, tracer.ops[end:], logits)
        return self._traces[key]
