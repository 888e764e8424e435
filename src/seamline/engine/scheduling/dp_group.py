"""The requests of one attention DP group: whose rows go into each step, and what becomes of the answers."""

from collections import deque
from collections.abc import Sequence
from typing import cast

from seamline.cache.page_pool import PagePool
from seamline.engine.requests.request import Acceptance, Request
from seamline.engine.scheduling.admission import Admission
from seamline.engine.scheduling.drafters import DraftConfig, Drafter, ModelDrafter, NgramDrafter
from seamline.engine.scheduling.running_request import RunningRequest
from seamline.engine.scheduling.waiting_queue import Call, Ticket
from seamline.executor.descriptor import Reply, Segment
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import NOT_FINITE, SampleResult

SHORT_PROMPT_RATIO = 4  # a prompt is short beside one that is this many times as long
PREFILL_SHARE = 1 / 4  # of a step's rows, which decodes and drafts leave to a prompt that needs them

Work = list[tuple[RunningRequest, Segment]]


class DPGroup:
    def __init__(self, pool: PagePool, slots: int, *, exact: bool, drafting: DraftConfig | None = None) -> None:
        self.pool = pool
        self.acceptance = Acceptance()
        self._admission = Admission(pool, slots, on_preempt=self._unschedule)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._exact, self._drafts = exact, drafting
        self._prefilling: deque[RunningRequest] = deque()  # runs with tokens that no step has taken yet, oldest first
        self._ready: deque[RunningRequest] = deque()  # runs that await a decode, longest waiting first
        self._drafting: deque[RunningRequest] = deque()  # runs that await a step of the draft model

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    def add(self, request: Request, call: Call = None) -> None:
        """Without a `call`, the request is one of its own."""
        self._admission.enqueue(request, request if call is None else call)

    def abort(self, request: Request, message: str) -> None:
        """Abort it if it is here. Pages that a step is using come back when that step does."""
        if request in self.waiting:
            self.waiting.remove(request)
            request.abort(message)
        elif run := self.running.get(request):
            request.abort(message)
            self._unschedule(run)
            if not run.in_flight:
                self._admission.release(run)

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
        self._admission.short_of_pages = False
        self._seat_newcomers(rows, most_running=rows * microbatches)
        if self._prefilling:
            rows -= min(int(rows * PREFILL_SHARE), sum(run.num_unscheduled for run in self._prefilling))
        stalled, ready, most = [], self._ready, -(-len(self.running) // microbatches)
        while ready and rows and len(work) < most:
            run = ready.popleft()
            length, grammar_matcher = len(run.request.tokens), run.request.grammar_matcher
            room = rows - (length - run.num_scheduled)
            waits = room < 0 or (grammar_matcher and not grammar_matcher.is_ready())
            if waits or (length > len(run.lease.pages) * PAGE_TOKENS and not self._admission.grow(run)):
                stalled.append(run)
                continue
            draft = run.drafter.tokens[:room] if run.drafter else []
            segment = run.decode(draft)
            segment.save = None if draft else self.pool.snapshot(run.lease, run.num_scheduled)
            work.append((run, segment))
            rows -= len(segment.tokens)
        if stalled:  # an older run may have preempted some of them since
            ready.extendleft(run for run in reversed(stalled) if run.request in self.running)
        return work

    def prefills(self, rows: int) -> Work:
        """Chunks of at most `rows` in all. Prompts go in turn, but up to half the rows go to much shorter ones."""
        if not rows:
            return []
        work: Work = []
        if first := self._next_prefill():
            work += self._short_prefills(rows // 2, first.prefill_tokens)
            self._prefilling.appendleft(first)
        elif blocked := self._admission.next_in_turn():
            work += self._short_prefills(rows, blocked.uncached_tokens)
        rows -= sum(len(segment.tokens) for _, segment in work)
        short = len(work)
        while first and rows and (run := self._next_prefill()):
            work.append((run, self._chunk(run, rows)))
            rows -= len(work[-1][1].tokens)
        self._prefilling.extendleft(run for run, _ in reversed(work[short:]) if run.num_unscheduled)
        self._prefilling.extend(run for run, _ in work[:short] if run.num_unscheduled)
        return work

    def complete(self, run: RunningRequest, segment: Segment, replies: Sequence[Reply]) -> None:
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

    def complete_draft(self, run: RunningRequest, segment: Segment, replies: Sequence[Reply]) -> None:
        assert run.draft_model
        run.in_flight -= 1
        run.draft_model.take(replies)
        self._advance(run)

    def _take(
        self, run: RunningRequest, segment: Segment, replies: Sequence[Reply], tapped: list[tuple[bytes, ...]]
    ) -> int:
        """Give the request its answers, up to the first that differs from the draft. Returns the positions settled."""
        request = run.request
        draft = segment.tokens[len(request.tokens) - segment.start :]
        answers = cast(Sequence[SampleResult], replies[: len(segment.draws)])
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
            run.num_verified = draw.position + 1
            if draw.scored_token is not None:
                request.scored.append(drawn)
                continue
            if not (run.prefix_published or run.draft_model):
                self._admission.share_prefix(run)  # others can use the prompt now, without waiting for its completion
            request.accept(drawn)
            run.awaits_decode = not request.finish
        return settled

    def _draft_length(self, run: RunningRequest, drafter: Drafter) -> int:
        """A draft takes only rows and pages that nobody else needs."""
        request, drafting, pages = run.request, self._drafts, run.lease.pages
        assert drafting
        length = len(request.tokens)
        if request.finish or length - run.num_scheduled > drafting.steps + 1:
            return 0  # in the last case, a plain step lets a recurrence catch up
        left = request.max_new_tokens - request.completion_tokens
        rows = drafting.rows - int(drafting.rows * PREFILL_SHARE) if self.waiting else drafting.rows
        most = drafter.pacing.next_length(max(min(drafting.steps, left - 1, rows // len(self.running) - 1), 0))
        while most and len(pages) * PAGE_TOKENS < length + most and self.pool.available >= len(self.running):
            self.pool.grow(run.lease)
        return max(min(most, len(pages) * PAGE_TOKENS - length), 0)

    def _advance(self, run: RunningRequest) -> None:
        """After one of its steps, put a run in line for the next, or let it go."""
        request, follower = run.request, run.draft_model
        aborted = request.finish and request.finish["type"] == "abort"
        if follower and follower.needs_step and not (follower.in_flight or aborted):
            if run not in self._drafting:
                self._drafting.append(run)
        elif run.in_flight:
            return
        elif request.finish:
            self._admission.release(run)
        elif run.awaits_decode:
            if not run.prefix_published:
                self._admission.share_prefix(run)
            if request.grammar_matcher:
                request.grammar_matcher.look_ahead(run.drafter.tokens if run.drafter else ())
            self._ready.append(run)

    def _seat_newcomers(self, rows: int, most_running: int) -> None:
        """Let calls with nothing running into a full group, until their prompts would fill a step."""
        while rows > 0 and (run := self._admission.admit_by_displacing(most_running)):
            self._prefilling.append(self._with_drafter(run))
            rows -= run.num_unscheduled

    def _next_prefill(self) -> RunningRequest | None:
        """Takes the oldest prompt that has begun out of its line, or else admits the next in turn."""
        if self._prefilling:
            return self._prefilling.popleft()
        ticket = self._admission.next_in_turn()
        return self._admit(ticket) if ticket else None

    def _short_prefills(self, rows: int, long_tokens: int) -> Work:
        """Chunks of the prompts that are short beside one of `long_tokens`, the shortest first."""
        work: Work = []
        while rows and (run := self._shortest_prefill(long_tokens // SHORT_PROMPT_RATIO)):
            work.append((run, self._chunk(run, rows)))
            rows -= len(work[-1][1].tokens)
        return work

    def _shortest_prefill(self, most_tokens: int) -> RunningRequest | None:
        """Takes the prompt with the least to compute out of its line, if that is at most `most_tokens`."""
        begun = min(self._prefilling, key=lambda run: run.num_unscheduled, default=None)
        if begun and begun.num_unscheduled > most_tokens:
            begun = None
        ticket = self._admission.shortest_waiting()
        bound = begun.num_unscheduled - 1 if begun else most_tokens
        if ticket and ticket.uncached_tokens <= bound and (admitted := self._admit(ticket)):
            return admitted
        if begun:
            self._prefilling.remove(begun)
        return begun

    def _chunk(self, run: RunningRequest, rows: int) -> Segment:
        """The next tokens of a prompt. A chunk ends where its recurrent state is to be saved."""
        request, lease, start = run.request, run.lease, run.num_scheduled
        next_mark = next((mark for mark in lease.marks if mark > start), len(request.tokens))
        end = min(start + rows, next_mark)
        segment = run.segment(request.tokens[start:end], request.draws(start, end))
        segment.restore = lease.restore if start == lease.cached_tokens else None
        segment.save = self.pool.snapshot(lease, end)
        return segment

    def _admit(self, ticket: Ticket) -> RunningRequest | None:
        run = self._admission.admit(ticket)
        return self._with_drafter(run) if run else None

    def _with_drafter(self, run: RunningRequest) -> RunningRequest:
        if drafting := self._drafts:
            request, spare = run.request, run.slot + drafting.spare_slots
            model = drafting.model
            run.drafter = (
                ModelDrafter(request, model, run.num_scheduled, (run.slot, spare)) if model else NgramDrafter(request)
            )
            run.spare = spare if drafting.target_scans else None
            request.acceptance = request.acceptance or Acceptance()
        return run

    def _fail(self, run: RunningRequest, position: int, cause: int) -> None:
        if cause == NOT_FINITE:
            self.pool.retract(run.lease)
            run.num_verified = 0
            message = f"The logits at position {position} are not finite. " + (
                "A sum left the range of exact mode's grid, or the model made a NaN. Try without --exact."
                if self._exact
                else "The model made a NaN or an infinity. Check its weights, or try --dtype float32."
            )
        elif run.request.grammar_matcher and run.request.grammar_matcher.failure:
            message = (
                f"The grammar failed after position {position}: {run.request.grammar_matcher.failure}. Make it simpler."
            )
        else:
            message = f"logit_bias, min_new_tokens and the grammar, if any, allow no token after position {position}."
        self._unschedule(run)
        run.request.abort(message)

    def _unschedule(self, run: RunningRequest) -> None:
        for line in (self._prefilling, self._ready, self._drafting):
            if run in line:
                line.remove(run)
