"""One request while it holds pages: the segments that it sends, and what it makes of their replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from seamline.cache.page_pool import Lease, pages_for
from seamline.engine.requests.request import Request
from seamline.engine.scheduling.drafters import Drafter, ModelDrafter
from seamline.engine.scheduling.waiting_queue import Call
from seamline.executor.descriptor import Reply, Segment
from seamline.kernels.sampling import SampleRequest


@dataclass(slots=True, eq=False)
class RunningRequest:
    """From a request's admission until it ends or is preempted."""

    request: Request
    lease: Lease
    state: int
    num_scheduled: int  # tokens whose rows are cached, or on their way
    num_verified: int = 0  # tokens whose rows led to finite logits; only these may serve as a prefix
    in_flight: int = 0  # steps
    awaits_decode: bool = False
    prefix_published: bool = False  # its prompt, as a prefix
    drafter: Drafter | None = None
    spare: int | None = None  # a second slot, in which a recurrence tries a draft
    slot: int = 0  # the one that it was admitted with
    call: Call = None
    out_of_turn: bool = False  # it was admitted ahead of a longer prompt
    prefill_tokens: int = field(init=False)  # all that it had to compute when it was admitted

    def __post_init__(self) -> None:
        self.prefill_tokens = self.num_unscheduled

    @property
    def num_unscheduled(self) -> int:
        """The tokens that no step has taken yet."""
        return max(len(self.request.tokens) - self.num_scheduled, 0)

    @property
    def draft_model(self) -> ModelDrafter | None:
        return self.drafter if isinstance(self.drafter, ModelDrafter) else None

    @property
    def shareable(self) -> int:
        """The tokens that may serve as a prefix. A draft model's keys lie in the same pages."""
        return min(self.num_verified, self.draft_model.fed) if self.draft_model else self.num_verified

    def segment(self, tokens: list[int], draws: list[SampleRequest]) -> Segment:
        """Send the next tokens."""
        start = self.num_scheduled
        self.num_scheduled += len(tokens)
        self.in_flight += 1
        segment = Segment(tokens, start, self.lease.pages[: pages_for(self.num_scheduled)], self.state, draws)
        self.request.fill(segment)
        if self.draft_model:
            segment.taps += self.draft_model.model.taps
        return segment

    def decode(self, draft: list[int]) -> Segment:
        """The newest token and a draft after it. A recurrence also sees again what it had to take back."""
        request = self.request
        draws = [request.next_draw(draft[:length]) for length in range(len(draft) + 1)]
        segment = self.segment(request.tokens[self.num_scheduled :] + draft, draws)
        if draft and self.spare is not None:
            segment.state, segment.restore = self.spare, self.state
        self.awaits_decode = False
        return segment

    def settle(self, segment: Segment, rejected: int) -> None:
        """After a draft's verdict. Rejected keys are simply written over, but a recurrence must start again."""
        if self.spare is None:
            self.num_scheduled -= rejected
        elif rejected:
            self.num_scheduled = segment.start
        else:
            self.state, self.spare = self.spare, self.state

    def tapped(self, segment: Segment, replies: Sequence[Reply]) -> list[tuple[bytes, ...]]:
        """For each of the segment's tokens, the rows of its taps."""
        rows, count = cast(Sequence[bytes], replies[len(segment.draws) :]), len(segment.tokens)
        return [tuple(rows[token::count]) for token in range(count)] if rows else []
