"""The requests of one attention DP group: which wait, which run, and which must give up their pages."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import cast

from seamline.cache.page_pool import PagePool
from seamline.engine.requests.request import Acceptance, Request
from seamline.engine.scheduling.drafters import Drafter, Drafting, Lookup, ModelDrafter
from seamline.engine.scheduling.run import Run
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import NOT_FINITE, Drawn
from seamline.stream.descriptor import Reply, Segment

WORTH_WAITING_TOKENS = 4 * PAGE_TOKENS  # a shorter prefix is cheaper to compute twice than to wait a step for


Work = list[tuple[Run, Segment]]


class DPGroup:
    """First come, first served. A run may preempt only younger ones, so the oldest always advances."""

    def __init__(self, pool: PagePool, slots: int, *, exact: bool, drafting: Drafting | None = None) -> None:
        self.pool = pool
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Run] = {}  # oldest first
        self.preemptions = 0
        self.acceptance = Acceptance()
        self._exact, self._drafts = exact, drafting
        self._free_states = list(reversed(range(slots)))
        self._prefilling: deque[Run] = deque()  # runs with tokens that no step has taken yet, oldest first
        self._ready: deque[Run] = deque()  # runs that await a decode, longest waiting first
        self._drafting: deque[Run] = deque()  # runs that await a step of the draft model
        self._short_of_pages = False

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def abort(self, request: Request, message: str) -> None:
        """Abort it if it is here. Pages that a step is using come back when that step does."""
        if request in self.waiting:
            del self.waiting[request]
            request.abort(message)
        elif run := self.running.get(request):
            request.abort(message)
            self._unschedule(run)
            if not run.in_flight:
                self._release(run)

    def drafts(self, rows: int) -> Work:
        """A step of the draft model, if any request needs one."""
        work: Work = []
        while rows and self._drafting:
            run = self._drafting.popleft()
            assert run.draft_model
            run.in_flight += 1
            work.append((run, run.draft_model.segment(rows, run.lease.pages)))
            rows -= len(work[-1][1].tokens)
        return work

    def decodes(self, rows: int, microbatches: int) -> Work:
        """The newest token and any draft, for this microbatch's share of the running requests."""
        work: Work = []
        stalled, ready, most = [], self._ready, -(-len(self.running) // microbatches)
        self._short_of_pages = False
        while ready and rows and len(work) < most:
            run = ready.popleft()
            length, guide = len(run.request.tokens), run.request.guide
            room = rows - (length - run.sent)
            waits = room < 0 or (guide and not guide.is_ready())
            if waits or (length > len(run.lease.pages) * PAGE_TOKENS and not self._grow(run)):
                stalled.append(run)
                continue
            draft = run.drafter.tokens[:room] if run.drafter else []
            segment = run.decode(draft)
            segment.save = None if draft else self.pool.snapshot(run.lease, run.sent)
            work.append((run, segment))
            rows -= len(segment.tokens)
        if stalled:  # an older run may have preempted some of them since
            ready.extendleft(run for run in reversed(stalled) if run.request in self.running)
        return work

    def prefills(self, rows: int) -> Work:
        """Chunks of at most `rows` in all: the rest of the prompts that have begun, then new ones."""
        work: Work = []
        while rows and (run := self._prefilling.popleft() if self._prefilling else self._admit()):
            request, lease, start = run.request, run.lease, run.sent
            end = min(start + rows, next((at for at in lease.marks if at > start), len(request.tokens)))
            segment = run.segment(request.tokens[start:end], request.draws(start, end))
            segment.restore = lease.restore if start == lease.cached_tokens else None
            segment.save = self.pool.snapshot(lease, end)
            work.append((run, segment))
            rows -= end - start
        self._prefilling.extendleft(run for run, _ in reversed(work) if run.sent < len(run.request.tokens))
        return work

    def complete(self, run: Run, segment: Segment, replies: Sequence[Reply]) -> None:
        request, stop = run.request, segment.start + len(segment.tokens)
        run.in_flight -= 1
        drafted, tapped = max(stop - len(request.tokens), 0), run.tapped(segment, replies)
        if not request.finish:
            settled = self._take(run, segment, replies, tapped)
            if drafted:
                run.settle(segment, rejected=stop - settled)
            if follower := run.draft_model:
                taps = len(follower.model.taps)
                follower.follow(segment.start, settled, [b"".join(rows[-taps:]) for rows in tapped] if taps else [])
            if run.drafter and (run.awaits_decode or request.finish):
                run.drafter.begin(self._draft_length(run, run.drafter))
        self._advance(run)

    def complete_draft(self, run: Run, segment: Segment, replies: Sequence[Reply]) -> None:
        assert run.draft_model
        run.in_flight -= 1
        run.draft_model.take(replies)
        self._advance(run)

    def _take(self, run: Run, segment: Segment, replies: Sequence[Reply], tapped: list[tuple[bytes, ...]]) -> int:
        """Give the request its answers, up to the first that differs from the draft. Returns the positions settled."""
        request = run.request
        draft = segment.tokens[len(request.tokens) - segment.start :]
        answers = cast(Sequence[Drawn], replies[: len(segment.draws)])
        accepted = next((at for at, token in enumerate(draft) if answers[at].token != token), len(draft))
        settled = segment.start + len(segment.tokens) - len(draft) + accepted
        # A finished request is read at once by another thread, so all else is noted before its tokens are.
        if hidden := request.hidden_states:
            fresh = tapped[len(hidden.rows) - segment.start : settled - segment.start]
            hidden.rows += [rows[: len(hidden.taps)] for rows in fresh]
        if draft and run.drafter and request.acceptance:
            run.drafter.pacing.note(len(draft), accepted)
            request.acceptance.add(len(draft), accepted)
            self.acceptance.add(len(draft), accepted)
        for draw, drawn in zip(segment.draws, answers, strict=True):
            if request.finish or draw.position >= settled:
                break
            if drawn.token < 0:
                self._fail(run, draw.position, drawn.token)
                break
            run.sound = draw.position + 1
            if draw.given is not None:
                request.scored.append(drawn)
                continue
            if not (run.offered or run.draft_model):
                self._share(run)  # others can use the prompt now, without waiting for its completion
            request.accept(drawn)
            run.awaits_decode = not request.finish
        return settled

    def _draft_length(self, run: Run, drafter: Drafter) -> int:
        """A draft takes only rows and pages that nobody else needs."""
        request, drafting, pages = run.request, self._drafts, run.lease.pages
        assert drafting
        length = len(request.tokens)
        if request.finish or length - run.sent > drafting.steps + 1:
            return 0  # in the last case, a plain step lets a recurrence catch up
        left = request.max_new_tokens - request.completion_tokens
        most = drafter.pacing.next_length(max(min(drafting.steps, left - 1, drafting.rows // len(self.running) - 1), 0))
        while most and len(pages) * PAGE_TOKENS < length + most and self.pool.available >= len(self.running):
            self.pool.grow(run.lease)
        return max(min(most, len(pages) * PAGE_TOKENS - length), 0)

    def _advance(self, run: Run) -> None:
        """After one of its steps, put a run in line for the next, or let it go."""
        request, follower = run.request, run.draft_model
        aborted = request.finish and request.finish["type"] == "abort"
        if follower and follower.needs_step and not (follower.in_flight or aborted):
            if run not in self._drafting:
                self._drafting.append(run)
        elif run.in_flight:
            return
        elif request.finish:
            self._release(run)
        elif run.awaits_decode:
            if not run.offered:
                self._share(run)
            if request.guide:
                request.guide.look_ahead(run.drafter.tokens if run.drafter else ())
            self._ready.append(run)

    def _admit(self) -> Run | None:
        if not self.waiting or not self._free_states or self._short_of_pages:
            return None
        request = next(iter(self.waiting))
        if self._prefix_is_coming(request):
            return None
        # With a page to spare for each running request, a newcomer is not preempted a few steps later.
        lease = self.pool.lease(request.keys, request.first_needed, spare=len(self.running))
        if lease is None:
            return None
        del self.waiting[request]
        if request.cached_tokens is None:
            request.cached_tokens = lease.cached_tokens
        slot = self._free_states.pop()
        run = self.running[request] = Run(request, lease, slot, lease.cached_tokens, slot=slot)
        if drafting := self._drafts:
            model, spare = drafting.model, slot + drafting.spare_slots
            run.drafter = ModelDrafter(request, model, run.sent, (slot, spare)) if model else Lookup(request)
            run.spare = spare if drafting.target_scans else None
            request.acceptance = request.acceptance or Acceptance()
        return run

    def _prefix_is_coming(self, request: Request) -> bool:
        """Whether the youngest run is now computing much of this prompt, as for `n` samples or a shared preamble."""
        leader = next(reversed(self.running), None)
        if leader is None or self.running[leader].offered or not self.pool.reuses_prefixes:
            return False
        end = self.pool.cached(request.keys, request.first_needed) + WORTH_WAITING_TOKENS
        return end <= request.first_needed and request.keys[:end] == leader.keys[:end]

    def _grow(self, run: Run) -> bool:
        """Find it a page, at the cost of younger runs. If they are all in flight, or it is the youngest, it waits."""
        while not self.pool.grow(run.lease):
            self._short_of_pages = True
            victim = next(other for other in reversed(self.running.values()) if not other.in_flight)
            if victim is run:
                return False
            self._unschedule(victim)
            self._release(victim)
            if not victim.request.finish:  # or else only its draft model was still catching up
                self.waiting[victim.request] = None
                self.waiting.move_to_end(victim.request, last=False)
                self.preemptions += 1
        return True

    def _fail(self, run: Run, position: int, cause: int) -> None:
        if cause == NOT_FINITE:
            self.pool.retract(run.lease)
            run.sound = 0
            message = f"The logits at position {position} are not finite. " + (
                "A sum left the range of exact mode's grid, or the model made a NaN. Try without --exact."
                if self._exact
                else "The model made a NaN or an infinity. Check its weights, or try --dtype float32."
            )
        elif run.request.guide and run.request.guide.failure:
            message = f"The grammar failed after position {position}: {run.request.guide.failure}. Make it simpler."
        else:
            message = f"logit_bias, min_new_tokens and the grammar, if any, allow no token after position {position}."
        self._unschedule(run)
        run.request.abort(message)

    def _unschedule(self, run: Run) -> None:
        for line in (self._prefilling, self._ready, self._drafting):
            if run in line:
                line.remove(run)

    def _share(self, run: Run) -> None:
        self.pool.share(run.lease, run.request.keys, run.shareable)
        run.offered = True

    def _release(self, run: Run) -> None:
        self._share(run)
        self.pool.release(run.lease)
        self._free_states.append(run.slot)
        del self.running[run.request]
