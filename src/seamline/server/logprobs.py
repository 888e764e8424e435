"""The engine's logprobs as the routes spell them. JSON has no infinity, so an impossible token gets `FLOOR`."""

from collections import deque
from dataclasses import dataclass

from seamline.engine.requests.detokenizer import Detokenizer, Share
from seamline.engine.requests.output_builder import Entry, Result
from seamline.engine.requests.request import Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.server.fields import Json

FLOOR = -9999.0  # OpenAI's


@dataclass(frozen=True, slots=True)
class Scored:
    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float | None]]  # likeliest first


class OutputLogprobs:
    """Pairs each token of a completion with its share of the text, and holds it back for as long as that text is."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._detokenizer = Detokenizer(tokenizer, request.text_rules)
        self._held: deque[Scored] = deque()

    def read(self, result: Result) -> list[tuple[Scored, Share]]:
        """`result` holds what is new since the last."""
        self._held += scored(result, "output")
        for token in result["output_ids"]:
            self._detokenizer.add(token)
        if result["meta_info"]["finish_reason"]:
            self._detokenizer.finish()
        return [(self._held.popleft(), share) for share in self._detokenizer.take_shares()]


def scored(result: Result, side: str) -> list[Scored]:
    """The tokens of the `side`, "input" or "output"."""
    meta = result["meta_info"]
    entries = meta[f"{side}_token_logprobs"]
    tops = meta.get(f"{side}_top_logprobs") or [None] * len(entries)
    return [
        Scored(token, finite(logprob), [(other, finite(value)) for value, other, _ in top or ()])
        for (logprob, token, _), top in zip(entries, tops, strict=True)
    ]


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, FLOOR)


def with_finite_logprobs(meta: Json) -> Json:
    """A result's `meta_info`, for the route that passes it on as it is."""

    def entries(given: list[Entry] | None) -> list[Entry] | None:
        return given and [(finite(logprob), token, text) for logprob, token, text in given]

    tokens = {key: entries(value) for key, value in meta.items() if key.endswith("_token_logprobs")}
    tops = {key: list(map(entries, value)) for key, value in meta.items() if key.endswith("_top_logprobs")}
    return meta | tokens | tops


def spelling(tokenizer: Tokenizer, token: int, *, is_first: bool) -> str:
    """A token's text. Part of a character is written as OpenAI writes it, and an id with no text as vLLM does."""
    if not tokenizer.piece(token):
        return f"token_id:{token}"
    piece = tokenizer.piece(token, is_first=is_first)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
