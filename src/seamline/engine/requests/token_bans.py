"""Tokens that may not come next because of those before them. The names and rules are transformers'."""

from collections.abc import Iterator
from contextlib import suppress

from seamline.engine.requests.sampling_params import SamplingParams


def banned_tokens(params: SamplingParams, tokens: list[int], prompt_tokens: int) -> Iterator[int]:
    """`tokens` is the prompt and the output so far."""
    if len(tokens) == prompt_tokens:
        yield from params.begin_suppress_tokens
    for *opening, last in params.bad_words_ids:
        if not opening or tokens[-len(opening) :] == opening:
            yield last
    if params.no_repeat_ngram_size == 1:
        yield from tokens
    elif params.no_repeat_ngram_size:
        yield from _followers(tokens, params.no_repeat_ngram_size - 1)


def _followers(tokens: list[int], length: int) -> Iterator[int]:
    """Each token that has followed the last `length` tokens before."""
    ending, end = tokens[-length:], length - 1
    with suppress(ValueError):
        while True:
            end = tokens.index(ending[-1], end, len(tokens) - 1) + 1
            if tokens[end - length : end] == ending:
                yield tokens[end]
