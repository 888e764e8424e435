"""The residual stream: turns a plan's steps into one rank's ops. It decides nothing; the plan has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from seamline.errors import ProofError
from seamline.executor.descriptor import FINAL, after_stage
from seamline.executor.stage import LoadedStage, NormRead, ScaledAdd
from seamline.executor.taps import Tapping
from seamline.executor.tracer import Tracer, wire_of
from seamline.executor.values import Value, Values
from seamline.kernels.operands import AddNorm, Rows, Unfinalized
from seamline.kernels.program import Op
from seamline.planning.declarations import Collective, Passed, Wire
from seamline.planning.plan import (
    FETCHED,
    INPUT,
    RESIDUAL,
    Add,
    Communicate,
    Compute,
    Fetch,
    Finalize,
    Fusion,
    Handover,
    Keep,
    Read,
    Reorder,
    RunPrologue,
    Select,
    StagePlan,
    Step,
    Update,
)

ALL_ROWS = "residual.all"


class ResidualStream:
    """Traces one microbatch. Every rank walks the whole plan, and records only the steps of its pipeline part."""

    def __init__(
        self, plan: Sequence[StagePlan], loaded: Mapping[int, LoadedStage], step: Tracer, tapping: Tapping
    ) -> None:
        self._plan, self._loaded, self._tracer, self._tapping = plan, loaded, step, tapping
        self._span = step.layout.residual_span(step.batch)
        self._values = Values()
        self._index = 0
        self._running_part = 0
        self._await_fetch: Op | None = None
        self._spans: dict[str, int] = {}  # of what each branch left, also on earlier parts
        self.stage_starts: list[int] = []  # in the list of ops
        self.head_start: int | None = None  # the ops from here on run once for each chunk of logit rows

    def trace(self) -> Rows | None:
        """Record every step. Returns the logits of this rank's home rows, on the last part."""
        for index, stage in enumerate(self._plan):
            self._index, self._tracer.stage = index, stage.declaration.name
            self.stage_starts.append(len(self._tracer.ops))
            self._values.drop_all_but(RESIDUAL, FETCHED)
            for step in stage.steps:
                self._visit(step)
        last = self._plan[-1].declaration.branches[-1].name
        logits = self._values.use(last).rows if self.head_start is not None else None
        if owed := self._values.owed():
            raise ProofError(f"{', '.join(owed)} on rank {self._tracer.rank} is still owed when the step ends.")
        self._tracer.lane.workspace.keep_only(())
        return logits

    def _visit(self, step: Step) -> None:
        if isinstance(step, Compute):
            self._spans |= self._plan[self._index].declaration.branches[step.branch].spans
        if isinstance(step, Handover):
            self._hand_over(step)
        elif self._running_part == self._tracer.part:
            self._record(step)
        kept = (rows.data for rows in self._tracer.kept.values())
        self._tracer.lane.workspace.keep_only((*self._values.tensors(), *kept))

    def _record(self, step: Step) -> None:
        values, kernels = self._values, self._tracer.kernels
        match step:
            case Keep():
                value = values.use(step.value)
                kept = self._buffer(step.span, wire_of(value.rows))
                kernels.take(value.rows, kept, first=self._tracer.rows.offset(step.span, value.span))
                values.put(step.result, Value(kept, step.span, value.owed))
            case Communicate():
                values.put(step.result, self._communicate(step, values.use(step.value)))
            case Finalize():
                value, plus = values.use(step.value), self._rows(step.plus)
                assert isinstance(value.content, Unfinalized)
                parts = value.content.parts
                out = plus or self._tracer.like(parts, parts.width, wire_of(parts).dtype)
                kernels.finalize(value.content, plus, out)
                values.put(step.value, replace(value, content=out))
            case Add():
                value, into = values.use(step.value), values.use(step.into)
                kernels.add(value.rows, into.rows, first=self._tracer.rows.offset(value.span, into.span))
                values.put(step.into, into)
            case Update():
                before = self._loaded[self._index - 1]
                before.update(self._residual(), values.use(step.value).rows, self._tracer)
                self._tap()
                if before.after_tap:
                    before.after_tap(self._residual(), self._tracer)
            case Select():
                self._select()
            case Read():
                read = self._loaded[self._index].read
                assert read
                read(self._residual(), self._new_input(), self._tracer)
            case RunPrologue():
                value, prologue = values.use(step.value), self._loaded[self._index].shards[step.branch].prologue
                assert prologue
                values.put(step.result, Value(prologue(value.rows, value.span, self._tracer), value.span))
            case Reorder():
                value = values.use(step.value)
                ordered = self._buffer(value.span, wire_of(value.rows))
                if step.to_tokens and ordered.adapters is not None:
                    ordered = replace(ordered, adapters=self._tracer.tables.in_token_order("adapters"))
                kernels.take(value.rows, ordered, index=self._tracer.tables.permutation(step.to_tokens))
                values.put(step.result, replace(value, content=ordered))
            case Fetch():
                self._fetch(step)
            case Compute():
                self._compute(step)
            case Fusion():
                self._fuse(step)

    def _communicate(self, step: Communicate, value: Value) -> Value:
        ranks = step.group.size
        if step.collective is Collective.ALL_REDUCE:
            self._tracer.all_reduce(step.value, step.group, value.rows)
            return value
        scatters = step.collective is Collective.REDUCE_SCATTER
        span, exchange = (1, self._tracer.reduce_scatter) if scatters else (ranks, self._tracer.all_gather)
        out = self._buffer(span, step.wire)
        exchange(step.result, step.group, value.rows, self._tracer.rows.edges(ranks), out)
        return Value(out, span, value.owed)

    def _compute(self, step: Compute) -> None:
        branch = self._plan[self._index].declaration.branches[step.branch]
        if branch.fetch:
            assert self._await_fetch
            self._tracer.ops.append(self._await_fetch)
            self._tracer.fetched = self._values.use(FETCHED).rows.data
        x = self._rows(step.value) or self._tracer.buffer(branch.leaves.span, 0)
        output = self._loaded[self._index].shards[step.branch].run(x, self._tracer)
        rows = output.parts if isinstance(output, Unfinalized) else output
        on_span = rows.count.data_ptr() == self._tracer.rows.count(branch.leaves.span).data_ptr()
        if not on_span or wire_of(rows) != branch.wire or branch.unfinalized != (rows is not output):
            raise ProofError(f"{self._tracer.stage}: what {branch.name} leaves is not what it declares.")
        self._values.put(step.result, Value(output, branch.leaves.span, owed=True))

    def _fetch(self, step: Fetch) -> None:
        offer = self._loaded[self._index + step.ahead].shards[step.branch].fetch_source
        assert offer
        own = Rows(offer.weights, offer.edges.diff()[step.exchange.group.index(self._tracer.rank)])
        bank = self._tracer.counted(offer.experts, offer.edges[-1], own.width, "uint8")
        ranks = self._tracer.members(step.exchange.group)
        call = self._tracer.call(Collective.ALL_GATHER, step.exchange.name, ranks, own, beside=True)
        transfer = self._tracer.transport.all_gather(call.route, own, offer.edges, bank)
        self._tracer.start(call, transfer)
        self._await_fetch = transfer.wait
        self._values.put(FETCHED, Value(bank, 1, owed=True))

    def _select(self) -> None:
        step, residual = self._tracer, self._residual()
        read, wire = self._loaded[self._index].read, self._plan[self._index].declaration.reads
        if self._tapping and read and wire:
            final = self._buffer(self._span, wire)
            read(residual, final, step)
            step.ops.append(partial(step.lane.taps.copy, FINAL, final))
        self.head_start = len(step.ops)
        step.rows = step.lane.selected_rows
        selected = self._buffer(self._span, wire_of(residual))
        step.kernels.take(residual, selected, index=step.lane.selected_rows.index(self._span))
        step.kept[ALL_ROWS] = residual  # later chunks select from it again
        self._values.put(RESIDUAL, Value(selected, self._span))

    def _hand_over(self, handover: Handover) -> None:
        step = self._tracer
        sender = self._running_part
        self._running_part += 1
        if step.part not in (sender, sender + 1):
            return
        ranks = tuple(part * step.layout.tp_size + step.rank for part in (sender, sender + 1))
        passed = {branch.gives for stage in self._plan[: self._index] for branch in stage.declaration.branches}
        for name, wire in handover.values:
            span, kept = self._span if name == RESIDUAL else self._spans[name], Passed(name, wire) in passed
            if step.part == sender:
                rows = step.kept[name] if kept else self._values.use(name).rows
                call = step.call(Collective.SEND, name, ranks, rows)
                step.run(call, step.transport.send(call.route, rows))
                continue
            rows = self._buffer(span, wire)
            call = step.call(Collective.SEND, name, ranks, rows)
            step.run(call, step.transport.receive(call.route, rows))
            if kept:
                step.kept[name] = rows
            else:
                self._values.put(name, Value(rows, span, owed=name != RESIDUAL))

    def _fuse(self, fusion: Fusion) -> None:
        """One kernel for update and read, which takes the reduce and the finalize along if the transport can."""
        *settling, update, _ = fusion.steps
        read, add, out = self._loaded[self._index].read, self._loaded[self._index - 1].update, self._new_input()
        if not (isinstance(read, NormRead) and isinstance(add, ScaledAdd) and isinstance(update, Update)):
            raise ProofError(f"{self._tracer.stage}: its read and the update before are declared plain, and are not.")
        then = AddNorm(self._residual().columns(0, out.width), add.scale, read.weight, read.eps, out)
        if not (settling and self._reduce_add_norm(settling, then)):
            for step in settling:
                self._record(step)
            self._tracer.kernels.add_norm(self._values.use(update.value).rows, then)
        self._tap()

    def _reduce_add_norm(self, settling: Sequence[Step], then: AddNorm) -> bool:
        """False if the transport declines, and then nothing has been paid."""
        first, reduce = settling[0], settling[-1]
        assert isinstance(reduce, Communicate)
        plus = first.plus if isinstance(first, Finalize) else None
        x = self._values.look(reduce.value).content
        rows = x.parts if isinstance(x, Unfinalized) else x
        call = self._tracer.call(reduce.collective, reduce.value, self._tracer.members(reduce.group), rows)
        transfer = self._tracer.transport.reduce_add_norm(
            call.route, x, self._values.look(plus).rows if plus else None, then
        )
        if transfer:
            self._tracer.run(call, transfer)
            for name in filter(None, (reduce.value, plus)):
                self._values.use(name)
        return transfer is not None

    def _residual(self) -> Rows:
        """The stream begins at zero, so that the embedding is added like any other stage's output."""
        if RESIDUAL not in self._values:
            stage = self._plan[self._index].declaration
            wire = stage.residual or stage.reads
            assert wire
            self._values.put(RESIDUAL, Value(self._buffer(self._span, wire), self._span))
            self._tracer.kernels.fill(self._values.use(RESIDUAL).rows)
        return self._values.use(RESIDUAL).rows

    def _new_input(self) -> Rows:
        wire = self._plan[self._index].declaration.reads
        assert wire
        self._values.put(INPUT, Value(self._buffer(self._span, wire), self._span))
        return self._values.look(INPUT).rows

    def _tap(self) -> None:
        """After an update, when the residual is complete."""
        before, stage = (each.declaration for each in self._plan[self._index - 1 : self._index + 1])
        ops, copy = self._tracer.ops, self._tracer.lane.taps.copy
        if self._tapping and (self._index == 1 or stage.layer > before.layer):
            ops.append(partial(copy, stage.layer, self._residual().columns(0, stage.tapped)))
        if self._tapping is Tapping.STAGES:
            ops.append(partial(copy, after_stage(self._index - 1), self._residual()))

    def _rows(self, name: str | None) -> Rows | None:
        return None if name is None else self._values.use(name).rows

    def _buffer(self, span: int, wire: Wire) -> Rows:
        return self._tracer.buffer(span, wire.width, wire.dtype)
