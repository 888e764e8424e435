"""One completion in the making: what to ask of the sampler next, and what to make of its answers."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from seamline.engine.requests.detokenizer import TextRules
from seamline.engine.requests.grammar import GrammarMatcher
from seamline.engine.requests.prompt_images import PromptImages
from seamline.engine.requests.sampling_params import SamplingParams
from seamline.engine.requests.token_bans import banned_tokens
from seamline.executor.descriptor import Segment
from seamline.kernels.sampling import SampleRequest, SampleResult, pack_ids

FinishReason = dict[str, Any]  # "type" is stop (with "matched"), length (with "length") or abort (with "message")


@dataclass(frozen=True, slots=True)
class Logprobs:
    start: int  # the first prompt token that gets an entry; as in SGLang, that entry has no value
    top: int = 0
    with_text: bool = False


@dataclass(slots=True)
class HiddenStates:
    taps: tuple[int, ...]
    listed: bool  # whether the caller named layers, and so gets a list for each
    rows: list[tuple[bytes, ...]] = field(default_factory=list)  # for each token that has been fed, each tap's


@dataclass(slots=True)
class Acceptance:
    steps: int = 0  # that verified a draft
    drafted: int = 0
    accepted: int = 0

    def add(self, drafted: int, accepted: int) -> None:
        self.steps += 1
        self.drafted += drafted
        self.accepted += accepted


@dataclass(slots=True, eq=False)
class Request:
    """Once it is submitted only the loop's thread changes it, and its lists only grow."""

    tokens: list[int]  # the prompt, then the output
    params: SamplingParams
    max_new_tokens: int
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    find_stop: Callable[[int], str | None] | None = None  # is fed each token, and answers a stop string once one ends
    text_rules: TextRules = field(default_factory=TextRules)
    grammar_matcher: GrammarMatcher | None = None
    logprobs: Logprobs | None = None
    hidden_states: HiddenStates | None = None
    adapter: int = 0
    pictures: PromptImages | None = None
    streams: bool = False  # whether the listener hears of each token, or only of the end
    listener: Callable[[Request], None] = lambda request: None

    prompt_tokens: int = field(init=False)
    cached_tokens: int | None = None  # None until it is first admitted
    scored: list[SampleResult] = field(default_factory=list)  # for the prompt's tokens after `logprobs.start`
    chosen: list[SampleResult] = field(default_factory=list)  # for the output, if logprobs are wanted
    acceptance: Acceptance | None = None  # if the engine drafts
    finish: FinishReason | None = None
    first_token_at: float | None = None  # by time.monotonic
    finished_at: float | None = None
    _counts: Counter[int] | None = None  # of the output, if a penalty needs them
    _prompt_ids: bytes = b""  # packed once, if the repetition penalty needs them
    _keys: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)
        params = self.params
        if params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1:
            self._counts = Counter()
        if params.repetition_penalty != 1:
            self._prompt_ids = pack_ids(self.tokens)

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def keys(self) -> list[int]:
        """Its tokens as the prefix cache knows them. Equal keys mean equal caches, so adapters and pictures count."""
        if not (self.adapter or self.pictures):
            return self.tokens
        if not self._keys:
            self._keys = self.tokens[:]
            if self.pictures:
                self.pictures.mark(self._keys)
            self._keys[0] += self.adapter << 32  # beyond any token; every later page is found through the first
        self._keys += self.tokens[len(self._keys) :]
        return self._keys

    @property
    def first_needed(self) -> int:
        """The first position of which something is still wanted. A cached prefix must not reach past it."""
        return min(self.first_drawn, len(self.hidden_states.rows)) if self.hidden_states else self.first_drawn

    @property
    def first_drawn(self) -> int:
        """The first position whose logits are still needed."""
        if self.logprobs and (unscored := self.logprobs.start + len(self.scored)) < self.prompt_tokens - 1:
            return unscored
        return len(self.tokens) - 1

    def draws(self, start: int, end: int) -> list[SampleRequest]:
        """For the rows from `start` to `end`. A row that was scored before a preemption is not scored again."""
        last, top = len(self.tokens) - 1, self.logprobs.top if self.logprobs else 0
        draws = [
            SampleRequest(position, self.tokens[position + 1], logprob=True, top_logprobs=top)
            for position in range(max(start, self.first_drawn), min(end, self.prompt_tokens - 1))
        ]
        if end > last:
            draws.append(self.next_draw())
        return draws

    def fill(self, segment: Segment) -> None:
        """Add to one of its segments what it brings beside its tokens, and the taps that it wants."""
        segment.adapter = self.adapter
        if self.hidden_states:
            segment.taps = self.hidden_states.taps
        if self.pictures:
            self.pictures.fill(segment)

    def next_draw(self, drafted: Sequence[int] = ()) -> SampleRequest:
        """Choose the next token, supposing that `drafted` came first.

        Even with `max_new_tokens` 0 one is drawn, to show that the prompt is sound.
        """
        params, logprobs, counts, length = self.params, self.logprobs, self._counts, len(self.tokens) + len(drafted)
        if drafted and counts is not None:
            counts = counts + Counter(drafted)
        bias = params.logit_bias
        if counts and (params.frequency_penalty or params.presence_penalty):
            bias = dict(bias)
            for token, count in counts.items():
                bias[token] = bias.get(token, 0.0) - params.frequency_penalty * count - params.presence_penalty
        if length - self.prompt_tokens < params.min_new_tokens:
            bias = bias | dict.fromkeys(self.stop_ids, -math.inf)
        if params.bans_tokens:
            banned = banned_tokens(params, [*self.tokens, *drafted], self.prompt_tokens)
            bias = bias | dict.fromkeys(banned, -math.inf)
        return SampleRequest(
            position=length - 1,
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self.seed,
            repetition_penalty=params.repetition_penalty,
            repeated=list(counts) if counts and params.repetition_penalty != 1 else [],
            prompt_ids=self._prompt_ids,
            bias=bias,
            allowed=self.grammar_matcher.mask(len(drafted)) if self.grammar_matcher else None,
            logprob=logprobs is not None,
            top_logprobs=logprobs.top if logprobs else 0,
        )

    def accept(self, drawn: SampleResult) -> None:
        """Take the answer to `next_draw`, and finish if that ends the completion."""
        token = drawn.token
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
        if self.max_new_tokens:
            self.tokens.append(token)
            if self.logprobs:
                self.chosen.append(drawn)
            if self._counts is not None:
                self._counts[token] += 1
            if token in self.stop_ids:
                return self.end({"type": "stop", "matched": token})
            if self.find_stop and (stop := self.find_stop(token)):
                return self.end({"type": "stop", "matched": stop})
        if len(self.tokens) - self.prompt_tokens == self.max_new_tokens:
            return self.end({"type": "length", "length": self.max_new_tokens})
        if self.grammar_matcher:
            self.grammar_matcher.advance(token)
        if self.streams:
            self.listener(self)

    def abort(self, message: str) -> None:
        if self.finish is None:
            self.end({"type": "abort", "message": message})

    def end(self, reason: FinishReason) -> None:
        self.finished_at, self.finish = time.monotonic(), reason
        self.grammar_matcher = None  # it can be megabytes, and a batch keeps its requests until the last has finished
        self.listener(self)
