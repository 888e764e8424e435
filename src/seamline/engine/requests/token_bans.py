"""Tokens that may not come next because of those before them. The names and rules are transformers'."""

from collections.abc import Iterator

from seamline.engine.requests.sampling_params import SamplingParams


def banned_tokens(params: SamplingParams, tokens: list[int], prompt_tokens: int) -> Iterator[int]:
    """`tokens` is the prompt and the output so far."""
    if len(tokens) == prompt_tokens:
        yield from params.begin_suppress_tokens
    for *prefix, last in params.bad_words_ids:
        if not prefix or tokens[-len(prefix) :] == prefix:
            yield last
    if params.no_repeat_ngram_size == 1:
        yield from tokens
    elif params.no_repeat_ngram_size:
        yield from _earlier_continuations(tokens, params.no_repeat_ngram_size - 1)


def _earlier_continuations(tokens: list[int], length: int) -> Iterator[int]:
    """Each token that has followed the last `length` tokens before."""
    suffix = tokens[-length:]
    end = length - 1
    while True:
        try:
            end = tokens.index(suffix[-1], end, len(tokens) - 1) + 1  # `index` scans far faster than a Python loop
        except ValueError:
            return
        if tokens[end - length : end] == suffix:
            yield tokens[end]
