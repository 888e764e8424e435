"""The engine's logprobs as the routes spell them. JSON has no infinity, so an impossible token gets `FLOOR`."""

from collections.abc import Callable
from dataclasses import dataclass

from seamline.engine.requests.request import Request
from seamline.engine.requests.results import Entry, Result
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.server.schemas import Json

FLOOR = -9999.0  # OpenAI's


@dataclass(frozen=True, slots=True)
class Scored:
    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float | None]]  # likeliest first


def scored(result: Result, side: str, start: int = 0) -> list[Scored]:
    """The tokens of the `side`, "input" or "output", from `start` on."""
    meta = result["meta_info"]
    entries = meta[f"{side}_token_logprobs"][start:]
    tops = meta.get(f"{side}_top_logprobs", [])[start:] or [None] * len(entries)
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


def spelling(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. Part of a character is written as OpenAI writes it, and an id with no text as vLLM does."""
    piece = tokenizer.piece(token)
    try:
        return piece.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def shown_bytes(tokenizer: Tokenizer, request: Request) -> Callable[[int], bytes]:
    """What each token adds to the request's text: nothing, if it is skipped or ends it."""
    piece = tokenizer.plain_piece if request.params.skip_special_tokens else tokenizer.piece
    return lambda token: piece(token) if request.params.no_stop_trim or token not in request.stop_ids else b""
