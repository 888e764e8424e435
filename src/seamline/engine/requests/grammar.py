"""Structured output: llguidance turns a grammar into a mask of the tokens that may come next.

None of its work runs on the loop's thread. A grammar compiles on its caller's, and masks are computed on a pool.
llguidance is imported only for the first grammar, so an engine runs where it is not installed.
"""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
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
        return Guide(*self._compiled(grammar), self._pool)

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

    def _compile(self, grammar: Grammar) -> tuple[LLMatcher, bytes]:
        from llguidance import LLMatcher

        from seamline.engine.requests.grammar_trial import LIMITS, fault_of

        tokens = self.tokens()
        try:
            source = _source(grammar)
        except ValueError as error:
            raise _refusal(grammar, str(error)) from None
        if fault := fault_of(source):
            raise _refusal(grammar, fault)
        matcher = LLMatcher(tokens, source, log_level=0, limits=LIMITS)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(grammar, matcher.get_error())
        return matcher, mask


class Guide:
    """One request's place in its grammar. A grammar that is complete allows only the end-of-text tokens."""

    def __init__(self, start: LLMatcher, mask: bytes, pool: ThreadPoolExecutor) -> None:
        self.failure: str | None = None  # once there is one, the mask allows nothing
        self._start, self._pool = start, pool
        self._matcher: LLMatcher | None = None  # a copy of `start`, which waiting requests do without
        self._mask: Future[bytes] = Future()
        self._mask.set_result(mask)
        self._due = 0.0

    def advance(self, token: int) -> None:
        self._due = time.monotonic() + PATIENCE_SECONDS
        self._mask = self._pool.submit(self._mask_after, token)

    def is_ready(self) -> bool:
        """Whether `mask` would return at once. Waits only for what is left of the patience."""
        return self._mask.done() or bool(wait([self._mask], max(self._due - time.monotonic(), 0)).done)

    def mask(self) -> bytes:
        return self._mask.result()

    def _mask_after(self, token: int) -> bytes:
        matcher = self._matcher = self._matcher or self._start.deep_copy()
        matcher.consume_token(token)  # errors, even its own panics, are kept in the matcher and not raised
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            self.failure = _brief(matcher.get_error())
            return b""
        return mask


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
