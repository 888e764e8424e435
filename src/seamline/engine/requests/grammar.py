"""Structured output: llguidance turns a grammar into a mask of the tokens that may come next.

None of its work runs on the loop's thread. A grammar compiles on its caller's, and masks are computed on a pool.
llguidance is imported only for the first grammar, so an engine runs where it is not installed.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from seamline.engine.requests.sampling_params import Grammar
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

PATIENCE_SECONDS = 0.002  # a request whose mask takes longer sits out the step, and holds up no other
MASK_THREADS = 8
KEPT_GRAMMARS = 16
MOST_ERROR_CHARACTERS = 300
# Where any white space is allowed, a small model may write nothing else until its tokens run out.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos_ids = tokenizer, vocabulary, eos_ids
        self._tokens: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(MASK_THREADS, thread_name_prefix="seamline-mask")
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def guide(self, grammar: Grammar) -> Guide:
        return Guide(self._compiled(grammar), self._pool)

    def tokens(self) -> LLTokenizer:
        """llguidance's index of the vocabulary. Building it, once, holds the interpreter's lock."""
        from llguidance import LLTokenizer

        backend = self._tokenizer.require("Grammars")
        if not self._eos_ids:
            raise InputError("Grammars need a token to end on. Set eos_token_id in the model's config.")
        with self._lock:
            if self._tokens is None:
                size = max(self._vocabulary, backend.get_vocab_size())
                try:
                    self._tokens = LLTokenizer(backend.to_str(), size, sorted(self._eos_ids))
                except ValueError as error:
                    raise InputError(f"Grammars do not work with this tokenizer: {_brief(str(error))}") from None
            return self._tokens

    def _compile(self, grammar: Grammar) -> Compiled:
        from llguidance import LLMatcher

        from seamline.engine.requests.grammar_trial import LIMITS, fault_of

        tokens = self.tokens()
        try:
            source = _source(grammar)
        except ValueError as error:
            raise _refusal(grammar, str(error)) from None
        if fault := fault_of(source):
            raise _refusal(grammar, fault)
        build = partial(LLMatcher, tokens, source, log_level=0, limits=LIMITS)
        matcher = build()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(grammar, matcher.get_error())
        return Compiled(build, mask, matcher)


@dataclass
class Compiled:
    """Copies of a matcher share its lexer, so each request's masks speed up the others'.

    They also share the limit on that lexer's size, and once one of them has passed it, all fail.
    """

    build: Callable[[], LLMatcher]
    first_mask: bytes
    shared: LLMatcher | None

    def copy(self) -> LLMatcher:
        shared = self.shared = self.shared or self.build()
        return shared.deep_copy()


class Guide:
    """One request's place in its grammar. A grammar that is complete allows only the end-of-text tokens."""

    def __init__(self, compiled: Compiled, pool: ThreadPoolExecutor) -> None:
        self._compiled, self._pool = compiled, pool
        self._matcher: LLMatcher | None = None  # waiting requests do without
        self._shares_lexer = True
        self._tokens: list[int] = []
        self._seen = 0  # of those, when the masks were asked for
        self._masks: Future[list[bytes]] = Future()  # for the next token, and for the one after each drafted token
        self._masks.set_result([compiled.first_mask])
        self._error: str | None = None
        self._due = 0.0

    def advance(self, token: int) -> None:
        self._tokens.append(token)

    def look_ahead(self, draft: Sequence[int] = ()) -> None:
        """Start on the masks of the next step."""
        self._due = time.monotonic() + PATIENCE_SECONDS
        self._masks = self._pool.submit(self._masks_after, self._tokens[self._seen :], list(draft))
        self._seen = len(self._tokens)

    def is_ready(self) -> bool:
        """Whether `mask` would return at once. Waits only for what is left of the patience."""
        return self._masks.done() or bool(wait([self._masks], max(self._due - time.monotonic(), 0)).done)

    def mask(self, drafted: int) -> bytes:
        """For the token after so many of the draft's."""
        if self._seen < len(self._tokens):  # it was preempted while its draft was being made
            self.look_ahead()
        return self._masks.result()[drafted]

    @property
    def failure(self) -> str | None:
        """Why the mask after the last accepted token allowed nothing, if the grammar is to blame."""
        return None if self._masks.result()[len(self._tokens) - self._seen] else self._error

    def _masks_after(self, accepted: list[int], draft: list[int]) -> list[bytes]:
        self._matcher = self._matcher or self._compiled.copy()
        masks = self._walk(self._matcher, accepted, draft)
        if self._error and self._shares_lexer:  # other requests may have filled it, so this one tries again alone
            self._compiled.shared, self._shares_lexer = None, False
            self._matcher = self._compiled.build()
            masks = self._walk(self._matcher, self._tokens, draft)
        return masks

    def _walk(self, matcher: LLMatcher, accepted: list[int], draft: list[int]) -> list[bytes]:
        """Moves `matcher` past the accepted tokens, and a copy through the draft."""
        masks, self._error = [], None
        matcher.consume_tokens(accepted)  # errors, even its own panics, are kept in the matcher and not raised
        for token in (*draft, None):
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                self._error = _brief(matcher.get_error())
                break
            masks.append(mask)
            if token is None or not _allows(mask, token):  # it will be rejected, so no later draw counts
                break
            matcher = matcher.deep_copy() if len(masks) == 1 else matcher
            matcher.consume_token(token)
        return masks + [b""] * (1 + len(draft) - len(masks))


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def _source(grammar: Grammar) -> str:
    from llguidance import LLMatcher

    if grammar.kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(grammar.text, defaults=JSON_SPACING)
    return (LLMatcher.grammar_from_regex if grammar.kind == "regex" else LLMatcher.grammar_from_lark)(grammar.text)


def _refusal(grammar: Grammar, fault: str) -> InputError:
    return InputError(f"{grammar.kind} cannot be compiled: {_brief(fault)}. Correct it, or make it simpler.")


def _brief(error: str) -> str:
    line = " ".join(error.partition("<state>")[0].partition("<non-verbose/>")[0].split()).rstrip(".")
    return line if len(line) <= MOST_ERROR_CHARACTERS else f"{line[:MOST_ERROR_CHARACTERS]}..."
