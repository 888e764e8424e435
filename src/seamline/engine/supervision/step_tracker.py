"""The ledger of steps in flight: which ranks have answered each, and with what."""

import time
from collections import deque
from dataclasses import dataclass, field
from operator import itemgetter

from seamline.executor.descriptor import Reply
from seamline.planning.layout import Layout
from seamline.transport.status_table import StatusTable

Answer = list[tuple[int, Reply]]
"""The replies whose home is one rank, each with its index among the step's replies."""


@dataclass(slots=True)
class _PendingStep:
    number: int  # within its replica, from 0
    since: float  # when it was submitted, or when the step before it ended if that is later
    missing: int  # ranks that have yet to answer
    answers: Answer = field(default_factory=list)


class StepTracker:
    """Ranks are numbered within the engine, one replica after another."""

    def __init__(self, layout: Layout) -> None:
        self._ranks = layout.replica_ranks
        self._in_flight: list[deque[_PendingStep]] = [deque() for _ in range(layout.dp_size)]
        self._submitted = [0] * layout.dp_size
        self._answered = [0] * layout.ranks

    def ranks_of(self, replica: int) -> range:
        return range(replica * self._ranks, (replica + 1) * self._ranks)

    def submit(self, replica: int) -> None:
        self._in_flight[replica].append(_PendingStep(self._submitted[replica], time.monotonic(), self._ranks))
        self._submitted[replica] += 1

    def answer(self, rank: int, answer: Answer) -> None:
        steps = self._in_flight[rank // self._ranks]
        step = steps[self._answered[rank] - steps[0].number]
        step.answers += answer
        step.missing -= 1
        self._answered[rank] += 1

    def take(self, replica: int) -> list[Reply] | None:
        """The replies of a replica's oldest step, once all its ranks have answered."""
        steps = self._in_flight[replica]
        if not steps or steps[0].missing:
            return None
        answers = steps.popleft().answers
        if steps:
            steps[0].since = time.monotonic()
        return [drawn for _, drawn in sorted(answers, key=itemgetter(0))]

    def oldest(self) -> list[tuple[float, int]]:
        """Each busy replica with the time since which its oldest step has run, the earliest first."""
        return sorted((steps[0].since, replica) for replica, steps in enumerate(self._in_flight) if steps)

    def overdue(self, replica: int, status_table: StatusTable, seconds: float) -> str:
        """The watchdog's error."""
        return f"A step outlasted --watchdog-timeout ({seconds:g} s).\n{self.describe_ranks(replica, status_table)}"

    def describe_ranks(self, replica: int, status_table: StatusTable) -> str:
        """One line for each rank of a replica, on its step and its collective."""
        return "\n".join(
            f"  rank {rank} is in step {self._answered[rank]}, {status_table.rank_status(rank)}"
            if self._answered[rank] < self._submitted[replica]
            else f"  rank {rank} has finished step {self._answered[rank] - 1}"
            for rank in self.ranks_of(replica)
        )
