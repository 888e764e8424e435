"""Guesses at one request's next tokens.

The target draws each position as it would without a draft, from the request's seed and that position, and keeps the
guesses that equal its draws. So a drafter decides how many tokens a step yields, and never which.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from seamline.cache.page_pool import pages_for
from seamline.engine.preparation.draft_model import DraftModel
from seamline.engine.requests.request import Request
from seamline.executor.descriptor import Reply, Segment
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import SampleRequest, SampleResult

MODEL_STEPS, LOOKUP_STEPS = 3, 7  # the longest drafts, by default
LEAST_CHANCE = 0.3  # of being accepted, for a token to be worth drafting
MEMORY = 0.75  # what is left of the earlier verdicts after each new one
LONGEST_PAUSE = 16  # steps
NGRAMS = (6, 4, 3, 2)  # the lengths of the endings that are looked up, in turn


@dataclass(frozen=True)
class DraftConfig:
    steps: int  # the most tokens of one draft
    rows: int  # the most in one step
    model: DraftModel | None = None
    target_scans: bool = False
    spare_slots: int = 0  # how far a request's second slot of state lies from its first


class DraftLength:
    """Drafts as many tokens as are likely to be accepted. If that is none, it pauses ever longer between tries."""

    def __init__(self) -> None:
        self._hits, self._tries = 3.0, 4.0
        self._pause = self._left = 0

    def next_length(self, most: int) -> int:
        if self._left:
            self._left -= 1
            return 0
        chance = self._hits / self._tries
        return min(most, next((length for length in range(1, most) if chance ** (length + 1) < LEAST_CHANCE), most))

    def note(self, drafted: int, accepted: int) -> None:
        self._hits = MEMORY * self._hits + accepted
        self._tries = MEMORY * self._tries + min(drafted, accepted + 1)
        poor = not accepted and self._hits < LEAST_CHANCE * self._tries
        self._left = self._pause = min(2 * self._pause or 1, LONGEST_PAUSE) if poor else 0


class Drafter:
    """Lasts as long as its request's pages."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.pacing = DraftLength()
        self.tokens: list[int] = []  # the draft

    def begin(self, length: int) -> None:
        """Start a draft of at most `length` tokens, after all that the request has."""
        self.tokens = []


class NgramDrafter(Drafter):
    """Finds where the request's last few tokens stood before, and guesses what followed them there."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._text = ""  # a character for each token, since `str.rfind` needs no index to be fast

    def begin(self, length: int) -> None:
        super().begin(length)
        if not length:
            return
        tokens = self.request.tokens
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for size in NGRAMS:
            if (start := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                self.tokens = (tokens[start + size : start + size + length] * length)[:length]  # a short loop repeats
                return


class ModelDrafter(Drafter):
    """Feeds a draft model the request's settled tokens, and then its own guesses one by one.

    The guesses' keys are written over once their positions settle, and their recurrent state is kept in a spare slot.
    """

    def __init__(self, request: Request, model: DraftModel, cached: int, slots: tuple[int, int]) -> None:
        super().__init__(request)
        self.model, self._slots, self._shift = model, slots, int(bool(model.taps))
        self.fed = self._known = 0 if model.scans else cached  # a draft's recurrent state has no snapshots
        self.in_flight = False
        self._rows: list[bytes] = []  # the target's taps, from position `fed` on
        self._own_row = b""
        self._length = 0

    def begin(self, length: int) -> None:
        super().begin(length)
        self._length = length
        if length:
            self._known = len(self.request.tokens) - self._shift

    def follow(self, start: int, stop: int, rows: Sequence[bytes]) -> None:
        """The target has settled the positions up to `stop`. `rows` are its taps from `start` on."""
        self._rows += rows[self.fed + len(self._rows) - start : stop - start]
        self._known = max(self._known, min(stop, len(self.request.tokens) - self._shift))

    @property
    def needs_step(self) -> bool:
        """Without a draft to make it catches up page by page, since a page is shared with both models' keys in it."""
        return len(self.tokens) < self._length or self._known // PAGE_TOKENS > self.fed // PAGE_TOKENS

    def segment(self, rows: int, pages: list[int]) -> Segment:
        model, (settled, spare) = self.model, self._slots
        if self.tokens:
            segment = Segment(self.tokens[-1:], self.fed + len(self.tokens) - 1, [], settled, [])
            segment.input_embeds = self._own_row.rjust(model.input_embed_bytes, b"\0")
            if model.scans:
                segment.state, segment.restore = spare, settled if len(self.tokens) == 1 else None
        else:
            start, count = self.fed, min(rows, self._known - self.fed)
            segment = Segment(self.request.tokens[start + self._shift :][:count], start, [], settled, [])
            segment.input_embeds = b"".join(row.ljust(model.input_embed_bytes, b"\0") for row in self._rows[:count])
            del self._rows[:count]
            self.fed += count
        stop = segment.start + len(segment.tokens)
        segment.pages = pages[: pages_for(stop)]
        if self._length and self.fed == self._known:
            segment.draws = [self._draw(stop - 1)]
            segment.taps = (model.own_tap,) if model.taps and len(self.tokens) + 1 < self._length else ()
        self.in_flight = True
        return segment

    def take(self, replies: Sequence[Reply]) -> None:
        self.in_flight = False
        if replies and isinstance(drawn := replies[0], SampleResult):
            ids = self.model.target_ids
            token = ids[drawn.token] if ids and drawn.token >= 0 else drawn.token
            if 0 <= token < self.model.target_vocabulary:
                self.tokens.append(token)
            else:  # a broken draft ends here, and the request goes on
                self._length = 0
            self._own_row = replies[-1] if isinstance(replies[-1], bytes) else b""

    def _draw(self, position: int) -> SampleRequest:
        """A model of its own draws with the target's random number, so the two agree as far as their logits do."""
        if self._shift:
            return SampleRequest(position)
        params = self.request.params
        top_k = max(params.top_k, 0)
        return SampleRequest(position, None, params.temperature, top_k, params.top_p, params.min_p, self.request.seed)
