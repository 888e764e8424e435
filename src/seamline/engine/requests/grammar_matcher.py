"""Follows one request through its grammar, and gives the mask of the tokens that may come next."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.engine.requests.grammar_source import one_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

MASK_WAIT_SECONDS = 0.002  # a request whose mask takes longer sits out the step, and holds up no other
EMPTY_MASK = b""  # it allows no token


@dataclass(eq=False)
class CompiledGrammar:
    """Copies of llguidance's matcher share its lexer, so each request's masks speed up the others'.

    They also share the limit on that lexer's size, and once one of them has passed it, all fail.
    """

    build: Callable[[], LLMatcher]  # a matcher with a lexer of its own
    first_mask: bytes
    prototype: LLMatcher | None

    def copy(self) -> LLMatcher:
        """A matcher that shares the lexer."""
        prototype = self.prototype or self.build()
        self.prototype = prototype
        return prototype.deep_copy()

    def drop_lexer(self) -> None:
        self.prototype = None


class GrammarMatcher:
    """Masks are computed on a pool of threads. A grammar that is complete allows only the end-of-text tokens."""

    def __init__(self, compiled: CompiledGrammar, pool: Executor) -> None:
        self._compiled = compiled
        self._pool = pool
        self._matcher: LLMatcher | None = None  # waiting requests do without
        self._shares_lexer = True
        self._tokens: list[int] = []  # that have been accepted
        self._num_submitted = 0  # how many of those there were when the masks were asked for
        self._masks: Future[list[bytes]] = Future()  # for the next token, and for the one after each drafted token
        self._masks.set_result([compiled.first_mask])
        self._error: str | None = None
        self._deadline = 0.0

    def advance(self, token: int) -> None:
        self._tokens.append(token)

    def look_ahead(self, draft: Sequence[int] = ()) -> None:
        """Start on the masks of the next step."""
        self._deadline = time.monotonic() + MASK_WAIT_SECONDS
        accepted = self._tokens[self._num_submitted :]
        self._masks = self._pool.submit(self._compute_masks, accepted, list(draft))
        self._num_submitted = len(self._tokens)

    def is_ready(self) -> bool:
        """Whether `mask` would return at once. Waits only for what is left of `MASK_WAIT_SECONDS`."""
        if self._masks.done():
            return True
        seconds_left = max(self._deadline - time.monotonic(), 0)
        return bool(wait([self._masks], seconds_left).done)

    def mask(self, num_drafted: int) -> bytes:
        """For the token after so many of the draft's."""
        if self._num_submitted < len(self._tokens):  # it was preempted while its draft was being made
            self.look_ahead()
        return self._masks.result()[num_drafted]

    @property
    def failure(self) -> str | None:
        """Why the mask after the last accepted token allowed nothing, if the grammar is to blame."""
        mask = self._masks.result()[len(self._tokens) - self._num_submitted]
        return self._error if mask == EMPTY_MASK else None

    def _compute_masks(self, accepted: list[int], draft: list[int]) -> list[bytes]:
        if self._matcher is None:
            self._matcher = self._compiled.copy()
        masks = self._walk(self._matcher, accepted, draft)
        if self._error and self._shares_lexer:  # other requests may have filled it, so this one tries again alone
            self._compiled.drop_lexer()
            self._shares_lexer = False
            self._matcher = self._compiled.build()
            masks = self._walk(self._matcher, self._tokens, draft)
        return masks

    def _walk(self, matcher: LLMatcher, accepted: list[int], draft: list[int]) -> list[bytes]:
        """Moves `matcher` past the accepted tokens, and a copy through the draft. Returns the mask at each place."""
        self._error = None
        masks = [EMPTY_MASK] * (1 + len(draft))
        matcher.consume_tokens(accepted)  # errors, even its own panics, are kept in the matcher and not raised
        for index in range(len(masks)):
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                self._error = one_line(matcher.get_error())
                break
            masks[index] = mask
            if index == len(draft) or not _allows(mask, draft[index]):  # it will be rejected, with all after it
                break
            if index == 0:
                matcher = matcher.deep_copy()
            matcher.consume_token(draft[index])
        return masks


def _allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return byte < len(mask) and bool(mask[byte] & (1 << bit))
