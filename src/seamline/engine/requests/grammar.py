"""Structured output: llguidance turns a grammar into a mask of the tokens that may come next.

None of its work runs on the loop's thread. Grammars compile on one pool of threads, and masks on another.
llguidance is imported only for the first grammar, so an engine runs where it is not installed.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from seamline.engine.requests.grammar_source import JSON_SPACING, brief, checked_source, refusal
from seamline.engine.requests.sampling_params import Grammar
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.errors import InputError
from seamline.threads import DaemonPool

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

__all__ = ["JSON_SPACING", "GrammarCache", "GrammarMatcher"]

PATIENCE_SECONDS = 0.002  # a request whose mask takes longer sits out the step, and holds up no other
MASK_THREADS = 8
MOST_COMPILING = 8  # grammars at once, each with a process
KEPT_GRAMMARS = 1024
KEPT_CHARACTERS = 1 << 22  # of all those together: a compiled grammar is some fifty times as large as its text
KEPT_LEXERS = 64  # a lexer grows with use, to megabytes. One that was dropped is built again in milliseconds


class GrammarCache:
    """Compiles each grammar once, however many callers bring it at the same time."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos_ids = tokenizer, vocabulary, eos_ids
        self._tokens: LLTokenizer | None = None
        self._tokens_lock, self._cache_lock = threading.Lock(), threading.Lock()
        self._compilers = DaemonPool(MOST_COMPILING, "seamline-grammar")
        self._pool = DaemonPool(MASK_THREADS, "seamline-mask")
        self._cache: OrderedDict[Grammar, Future[CompiledGrammar | str]] = (
            OrderedDict()
        )  # the least recently used first
        self._cached_characters = 0
        self._with_lexers: OrderedDict[CompiledGrammar, None] = OrderedDict()  # likewise

    def grammar_matcher(self, grammar: Grammar) -> GrammarMatcher:
        compiling = self._compiling(grammar)
        try:
            compiled = compiling.result()
        except Exception:  # not the grammar's fault, so the next caller tries again
            with self._cache_lock:
                self._forget(grammar)
            raise
        if isinstance(compiled, str):
            raise InputError(compiled)
        self._keep_lexer(compiled)
        return GrammarMatcher(compiled, self._pool)

    def tokens(self) -> LLTokenizer:
        """llguidance's index of the vocabulary. Building it, once, holds the interpreter's lock."""
        from llguidance import LLTokenizer

        backend = self._tokenizer.require("Grammars")
        eos_ids = sorted(token for token in self._eos_ids if backend.id_to_token(token) is not None)
        if not eos_ids:
            raise InputError("Grammars need a token to end on. Set eos_token_id in the model's config.")
        with self._tokens_lock:
            if self._tokens is None:
                size = max(self._vocabulary, backend.get_vocab_size())
                try:
                    self._tokens = LLTokenizer(backend.to_str(), size, eos_ids)
                except ValueError as error:
                    raise InputError(f"Grammars do not work with this tokenizer: {brief(str(error))}") from None
            return self._tokens

    def _compiling(self, grammar: Grammar) -> Future[CompiledGrammar | str]:
        with self._cache_lock:
            if grammar not in self._cache:
                self._cache[grammar] = self._compilers.submit(self._compile, grammar)
                self._cached_characters += len(grammar.text)
            self._cache.move_to_end(grammar)
            while len(self._cache) > KEPT_GRAMMARS or self._cached_characters > KEPT_CHARACTERS:
                self._forget(next(iter(self._cache)))
            return self._cache[grammar]

    def _forget(self, grammar: Grammar) -> None:
        if self._cache.pop(grammar, None):
            self._cached_characters -= len(grammar.text)

    def _keep_lexer(self, compiled: CompiledGrammar) -> None:
        with self._cache_lock:
            self._with_lexers[compiled] = None
            self._with_lexers.move_to_end(compiled)
            if len(self._with_lexers) > KEPT_LEXERS:
                self._with_lexers.popitem(last=False)[0].shared = None

    def _compile(self, grammar: Grammar) -> CompiledGrammar | str:
        """Or why it cannot be compiled. That is kept as text, since an exception would keep its callers' frames."""
        from llguidance import LLMatcher

        from seamline.engine.requests.grammar_trial import LIMITS

        try:
            build = partial(LLMatcher, self.tokens(), checked_source(grammar), log_level=0, limits=LIMITS)
        except InputError as error:
            return str(error)
        matcher = build()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            return str(refusal(grammar, matcher.get_error()))
        return CompiledGrammar(build, mask, matcher)


@dataclass(eq=False)
class CompiledGrammar:
    """Copies of a matcher share its lexer, so each request's masks speed up the others'.

    They also share the limit on that lexer's size, and once one of them has passed it, all fail.
    """

    build: Callable[[], LLMatcher]
    first_mask: bytes
    shared: LLMatcher | None

    def copy(self) -> LLMatcher:
        shared = self.shared = self.shared or self.build()
        return shared.deep_copy()


class GrammarMatcher:
    """One request's place in its grammar. A grammar that is complete allows only the end-of-text tokens."""

    def __init__(self, compiled: CompiledGrammar, pool: Executor) -> None:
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
                self._error = brief(matcher.get_error())
                break
            masks.append(mask)
            if token is None or not _allows(mask, token):  # it will be rejected, so no later draw counts
                break
            matcher = matcher.deep_copy() if len(masks) == 1 else matcher
            matcher.consume_token(token)
        return masks + [b""] * (1 + len(draft) - len(masks))


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
