"""`--audit`: as a rank runs, each collective that it starts is compared with the next one in the plan."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple, SupportsInt

from seamline.errors import ProofError
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.layout import BatchKind
from seamline.planning.placement import ranks_in_replica
from seamline.planning.plan import Plan, Select
from seamline.transport.interface import Route


@dataclass(frozen=True)
class CollectiveCall:
    """A collective as the transport was really asked for it."""

    stage: str
    collective: Collective
    route: Route
    wire: Wire
    rows: SupportsInt = 0  # the live count, which is read as the call starts

    def __str__(self) -> str:
        return _describe(self.stage, self.collective, self.route.ranks, self.wire)


@dataclass(frozen=True)
class _PlannedCall:
    stage: str
    exchange: Exchange
    ranks: tuple[int, ...]
    wire: Wire  # of this rank's rows

    def matches(self, call: CollectiveCall) -> bool:
        if (self.stage, self.exchange.collective, self.ranks) != (call.stage, call.collective, call.route.ranks):
            return False
        return self.exchange.nominal or self.wire == call.wire

    def __str__(self) -> str:
        return _describe(self.stage, self.exchange.collective, self.ranks, self.wire)


class _PlannedCalls(NamedTuple):
    body: list[_PlannedCall]  # before the head selects its rows
    head: list[_PlannedCall]  # once for each chunk of those


class Audit:
    """Follows one lane of one rank."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._rank = rank
        self._planned = {batch: _planned_calls(plan, batch, rank) for batch in plan.stages}
        self._expected: deque[_PlannedCall] = deque()
        self.sent: Counter[tuple[Collective, str]] = Counter()  # bytes handed to the transport, by the route's label

    def expect_body(self, batch: BatchKind) -> None:
        self._expected = deque(self._planned[batch].body)

    def expect_head(self, batch: BatchKind) -> None:
        self._expected = deque(self._planned[batch].head)

    def saw(self, call: CollectiveCall) -> None:
        planned = self._expected.popleft() if self._expected else None
        if planned is None or not planned.matches(call):
            raise ProofError(
                f"Audit: rank {self._rank} started {call}, where the plan has {planned or 'nothing more'}."
            )
        receives = call.collective is Collective.SEND and call.route.ranks[0] != self._rank
        if not receives:
            self.sent[call.collective, call.route.label] += int(call.rows) * call.wire.bytes

    def expect_finished(self) -> None:
        if self._expected:
            raise ProofError(f"Audit: rank {self._rank} ended its step without {self._expected[0]}.")


def _planned_calls(plan: Plan, batch: BatchKind, rank: int) -> _PlannedCalls:
    part_size = plan.layout.tp_size
    own_part, rank_in_part = divmod(rank, part_size)
    planned = _PlannedCalls(body=[], head=[])
    calls = planned.body
    for part, stage, instruction in plan.instructions_by_part(batch):
        if isinstance(instruction, Select):
            calls = planned.head
        for exchange in stage.exchanges(instruction):
            parts = (part, part + 1) if exchange.collective is Collective.SEND else (part,)
            if own_part in parts:
                ranks = ranks_in_replica(exchange.group, rank_in_part, parts, part_size)
                calls.append(_PlannedCall(stage.declaration.name, exchange, ranks, exchange.wire_on(rank_in_part)))
    return planned


def _describe(stage: str, collective: Collective, ranks: tuple[int, ...], wire: Wire) -> str:
    return f"the {collective.value} of {wire} a row over ranks {list(ranks)} at {stage}"
