"""The requests that wait for cache pages and a state slot, and whose turn it is."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from seamline.engine.requests.request import Request

Call = Hashable
"""Equal for requests that were submitted together, such as the samples of one prompt or the prompts of one batch."""


@dataclass(frozen=True, slots=True)
class Ticket:
    request: Request
    call: Call
    uncached_tokens: int  # what its prefill would have had to compute when it joined the queue


class WaitingQueue:
    """Each call has a line of its own, and the calls take turns. So a large batch holds up no other client."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Call, OrderedDict[Request, Ticket]] = OrderedDict()
        self._call_of: dict[Request, Call] = {}

    def __len__(self) -> int:
        return len(self._call_of)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._call_of)

    def __contains__(self, request: Request) -> bool:
        return request in self._call_of

    def append(self, ticket: Ticket) -> None:
        self._lines.setdefault(ticket.call, OrderedDict())[ticket.request] = ticket
        self._call_of[ticket.request] = ticket.call

    def prepend(self, ticket: Ticket) -> None:
        """For a preempted request, which has had its turn already."""
        self.append(ticket)
        self._lines[ticket.call].move_to_end(ticket.request, last=False)
        self._lines.move_to_end(ticket.call, last=False)

    def remove(self, request: Request) -> None:
        """The rest of its call goes behind the other calls."""
        call = self._call_of.pop(request)
        del self._lines[call][request]
        if self._lines[call]:
            self._lines.move_to_end(call)
        else:
            del self._lines[call]

    def heads(self) -> Iterator[Ticket]:
        """The first request of each call."""
        return (next(iter(line.values())) for line in self._lines.values())

    def next_in_turn(self, running_per_call: Counter[Call]) -> Ticket | None:
        """From the call that has the fewest requests running. Of equals, from the one that has waited longest."""
        best = None
        for ticket in self.heads():
            if not running_per_call[ticket.call]:
                return ticket
            if best is None or running_per_call[ticket.call] < running_per_call[best.call]:
                best = ticket
        return best
