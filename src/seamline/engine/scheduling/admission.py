"""Which requests of one DP group hold cache pages and a state slot, and which must give them up."""

from collections import Counter
from collections.abc import Callable

from seamline.cache.page_pool import PagePool, pages_for
from seamline.engine.requests.request import Request
from seamline.engine.scheduling.running_request import RunningRequest
from seamline.engine.scheduling.waiting_queue import Call, Ticket, WaitingQueue
from seamline.kernels.operands import PAGE_TOKENS

WORTH_WAITING_TOKENS = 4 * PAGE_TOKENS  # a shorter prefix is cheaper to compute twice than to wait a step for
OUT_OF_TURN_SHARE = 1 / 8  # of the cache: the most that short requests may take from one that waits for pages


class Admission:
    """Every request ends: a run that needs a page may preempt only younger ones, and no call loses its last run to a
    newcomer."""

    def __init__(self, pool: PagePool, slots: int, on_preempt: Callable[[RunningRequest], None]) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[Request, RunningRequest] = {}  # oldest first
        self.preemptions = 0
        self.short_of_pages = False  # a running request lacks one in this step, so no new one may start
        self._pool = pool
        self._on_preempt = on_preempt
        self._free_slots = list(reversed(range(slots)))
        self._running_per_call: Counter[Call] = Counter()

    def enqueue(self, request: Request, call: Call) -> None:
        self.waiting.append(self._ticket(request, call))

    def next_in_turn(self) -> Ticket | None:
        return self.waiting.next_in_turn(self._running_per_call)

    def shortest_waiting(self) -> Ticket | None:
        if not self._free_slots:
            return None
        return min(self.waiting.heads(), key=lambda ticket: ticket.uncached_tokens, default=None)

    def admit(self, ticket: Ticket) -> RunningRequest | None:
        """Give it pages and a slot, unless they lack or it had better wait."""
        request = ticket.request
        if not self._free_slots or self.short_of_pages or self._prefix_is_coming(request):
            return None
        first = self.next_in_turn()
        assert first
        out_of_turn = ticket is not first
        if out_of_turn and not self._may_overtake(ticket, first):
            return None
        # With a page to spare for each running request, a newcomer is not preempted a few steps later.
        lease = self._pool.lease(request.keys, request.first_needed, spare=len(self.running))
        if lease is None:
            return None
        self.waiting.remove(request)
        if request.cached_tokens is None:
            request.cached_tokens = lease.cached_tokens
        slot = self._free_slots.pop()
        run = RunningRequest(
            request, lease, slot, lease.cached_tokens, slot=slot, call=ticket.call, out_of_turn=out_of_turn
        )
        self.running[request] = run
        self._running_per_call[ticket.call] += 1
        return run

    def admit_by_displacing(self, most_running: int) -> RunningRequest | None:
        """If the group is full, a call with nothing running takes the place of a request of the largest call."""
        if not self.waiting or len(self._running_per_call) == len(self.running):
            return None  # no call has a request to spare
        ticket = self.next_in_turn()
        assert ticket
        if self._running_per_call[ticket.call] or self._prefix_is_coming(ticket.request):
            return None
        has_seat = bool(self._free_slots) and len(self.running) < most_running
        missing_pages = self._missing_pages(ticket)
        if has_seat and missing_pages <= 0:
            return None
        victims = self._victims(missing_pages)
        for victim in victims:
            self._preempt(victim)
        return self.admit(ticket) if victims else None

    def grow(self, run: RunningRequest) -> bool:
        """Find it a page, at the cost of younger runs. If they are all in flight, or it is the youngest, it waits."""
        while not self._pool.grow(run.lease):
            self.short_of_pages = True
            victim = next(other for other in reversed(self.running.values()) if not other.in_flight)
            if victim is run:
                return False
            self._preempt(victim)
        return True

    def share_prefix(self, run: RunningRequest) -> None:
        self._pool.share(run.lease, run.request.keys, run.shareable)
        run.prefix_published = True

    def release(self, run: RunningRequest) -> None:
        self.share_prefix(run)
        self._pool.release(run.lease)
        self._free_slots.append(run.slot)
        del self.running[run.request]
        self._running_per_call[run.call] -= 1
        if not self._running_per_call[run.call]:
            del self._running_per_call[run.call]

    def _ticket(self, request: Request, call: Call) -> Ticket:
        cached = self._pool.cached(request.keys, request.first_needed)
        return Ticket(request, call, len(request.tokens) - cached)

    def _preempt(self, run: RunningRequest) -> None:
        self._on_preempt(run)
        self.release(run)
        if not run.request.finish:  # or else only its draft model was still catching up
            self.waiting.prepend(self._ticket(run.request, run.call))
            self.preemptions += 1

    def _missing_pages(self, ticket: Ticket) -> int:
        """How many more pages `admit` would need. Negative if there are some to spare."""
        needed = self._pool.pages_needed(ticket.request.keys, ticket.request.first_needed)
        return needed + len(self.running) - self._pool.available

    def _victims(self, missing_pages: int) -> list[RunningRequest]:
        """The youngest runs of the largest calls, which free a slot and so many pages. Empty if none would."""
        counts = self._running_per_call.copy()
        idle: dict[Call, list[RunningRequest]] = {}
        for run in self.running.values():
            if not run.in_flight:
                idle.setdefault(run.call, []).append(run)
        victims: list[RunningRequest] = []
        while missing_pages > 0 or not victims:
            spare = [call for call, runs in idle.items() if runs and counts[call] > 1]
            if not spare:
                return []
            call = max(spare, key=counts.__getitem__)
            counts[call] -= 1
            victims.append(idle[call].pop())
            missing_pages -= victims[-1].lease.own_pages + 1  # and the page that was kept spare for it
        return victims

    def _may_overtake(self, ticket: Ticket, first: Ticket) -> bool:
        """Yes if both fit. Or else only within a share of the cache, so that `first` is not starved of pages."""
        wanted = pages_for(ticket.uncached_tokens) + 1
        if self._missing_pages(first) + wanted <= 0:
            return True
        taken = sum(run.lease.own_pages + 1 for run in self.running.values() if run.out_of_turn)
        beside_first = self._pool.pages - pages_for(len(first.request.tokens))
        return taken + wanted <= min(beside_first, self._pool.pages * OUT_OF_TURN_SHARE)

    def _prefix_is_coming(self, request: Request) -> bool:
        """Whether a prefill is computing much of this prompt, as for `n` samples or a shared preamble.

        Its pages come only when it ends. So the longer it has to go, the more of the prompt it must spare us.
        """
        if not self._pool.reuses_prefixes or request.first_needed < WORTH_WAITING_TOKENS:
            return False
        cached = self._pool.cached(request.keys, request.first_needed)
        for leader in self.running.values():
            if leader.prefix_published:
                continue
            end = cached + max(WORTH_WAITING_TOKENS, leader.num_unscheduled // 2)
            if end <= request.first_needed and request.keys[:end] == leader.request.keys[:end]:
                return True
        return False
