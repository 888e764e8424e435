"""The audit: as a rank runs, each collective that it starts is held against the next one in the plan."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import SupportsInt

from seamline.errors import ProofError
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.layout import Batch
from seamline.planning.plan import Plan, Select
from seamline.transport.interface import Route


@dataclass(frozen=True)
class Call:
    """A collective as the transport was really asked for it."""

    stage: str
    collective: Collective
    route: Route
    wire: Wire
    rows: SupportsInt = 0  # the live count, which is read as the call starts

    def __str__(self) -> str:
        return _describe(self.stage, self.collective, self.route.ranks, self.wire)


@dataclass(frozen=True)
class _Planned:
    stage: str
    exchange: Exchange
    ranks: tuple[int, ...]
    wire: Wire  # of this rank's rows

    def matches(self, call: Call) -> bool:
        same = (self.stage, self.exchange.collective, self.ranks) == (call.stage, call.collective, call.route.ranks)
        return same and (self.wire == call.wire or (self.exchange.nominal and not self.exchange.widths))

    def __str__(self) -> str:
        return _describe(self.stage, self.exchange.collective, self.ranks, self.wire)


class Audit:
    """Follows one lane of one rank."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._rank = rank
        self._planned = {batch: _planned(plan, batch, rank) for batch in plan.stages}
        self._due: deque[_Planned] = deque()
        self.sent: Counter[tuple[Collective, str]] = Counter()  # bytes handed to the transport, by the route's label

    def expect_body(self, batch: Batch) -> None:
        self._due = deque(self._planned[batch][0])

    def expect_head(self, batch: Batch) -> None:
        self._due = deque(self._planned[batch][1])

    def saw(self, call: Call) -> None:
        due = self._due.popleft() if self._due else None
        if not (due and due.matches(call)):
            raise ProofError(f"Audit: rank {self._rank} started {call}, where the plan has {due or 'nothing more'}.")
        if call.collective is not Collective.SEND or call.route.ranks[0] == self._rank:
            self.sent[call.collective, call.route.label] += int(call.rows) * call.wire.bytes

    def finished(self) -> None:
        if self._due:
            raise ProofError(f"Audit: rank {self._rank} ended its step without {self._due[0]}.")


def _planned(plan: Plan, batch: Batch, rank: int) -> tuple[list[_Planned], list[_Planned]]:
    """A rank's collectives before and after the head selects its rows."""
    size = plan.layout.tp_size
    own_part, within = divmod(rank, size)
    body: list[_Planned] = []
    head: list[_Planned] = []
    current = body
    for part, stage, step in plan.steps_by_part(batch):
        current = head if isinstance(step, Select) else current
        for exchange in stage.exchanges(step):
            parts = (part, part + 1) if exchange.collective is Collective.SEND else (part,)
            ranks = tuple(each * size + member for each in parts for member in exchange.group.of(within))
            if own_part in parts:
                widths = exchange.widths or (exchange.wire.width,)
                wire = Wire(widths[within % len(widths)], exchange.wire.dtype)
                current.append(_Planned(stage.declaration.name, exchange, ranks, wire))
    return body, head


def _describe(stage: str, collective: Collective, ranks: tuple[int, ...], wire: Wire) -> str:
    return f"the {collective.value} of {wire.width} {wire.dtype} a row over ranks {list(ranks)} at {stage}"
