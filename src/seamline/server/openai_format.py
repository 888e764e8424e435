"""What completions and chats share: sampling fields on the way in, and choices and usage on the way out."""

import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from seamline.engine.engine import Engine
from seamline.engine.requests.detokenizer import TextRules
from seamline.engine.requests.output_builder import Result
from seamline.engine.requests.request import Request
from seamline.errors import InputError
from seamline.server.fields import Json
from seamline.server.refusals import Refusal
from seamline.server.schemas import Sampled, StreamOptions

_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_NOT_SAMPLING = {
    "add_special_tokens",
    "lora_path",
    "model",
    "response_format",
    "rid",
    "stream",
    "stream_options",
    "user",
}


def sampling_params(body: Sampled, max_tokens: int | None, defaults: Mapping[str, Any]) -> Json:
    """The request's sampling fields, as the engine spells them. A default never contradicts what the request says."""
    fields = {name: getattr(body, name) for name in Sampled.model_fields if name not in _NOT_SAMPLING}
    params = {**defaults, **{_RENAMED.get(name, name): value for name, value in fields.items() if value is not None}}
    params["max_new_tokens"] = max_tokens  # None fills the context, until `limit_length` applies the default
    if body.min_tokens is None and max_tokens is not None:
        params["min_new_tokens"] = min(defaults.get("min_new_tokens", 0), max_tokens)
    params["logit_bias"] = defaults.get("logit_bias", {}) | (body.logit_bias or {})

    wanted = body.response_format
    if wanted and wanted.json_schema and wanted.json_schema.schema_ is not None:
        if params.get("json_schema", wanted.json_schema.schema_) != wanted.json_schema.schema_:
            raise InputError("response_format and json_schema have different schemas. Give one of them.")
        params["json_schema"] = wanted.json_schema.schema_
    elif wanted and wanted.type == "json_object":
        params.setdefault("json_schema", {"type": "object"})
    return params


def limit_length(requests: Sequence[Request], default_tokens: int) -> None:
    """Apply a route's default to requests without `max_tokens`. It gives way to `min_tokens`, and to the context."""
    for request in requests:
        if request.params.max_new_tokens is None:
            request.max_new_tokens = min(request.max_new_tokens, max(default_tokens, request.params.min_new_tokens))


def requests_for(
    engine: Engine, prompts: Sequence[str | list[int]], params: Json, text_rules: TextRules, **options: Any
) -> list[Request]:
    """The engine's requests. Its complaints come back in the names that the client used."""
    given = prompts if len(prompts) > 1 else prompts[0]
    text, ids = (given, None) if isinstance(prompts[0], str) else (None, given)
    try:
        return engine.parser.requests(text, params, ids, text_rules, **options)
    except InputError as error:
        theirs = {ours: name for name, ours in _RENAMED.items()} | {"input_ids": "prompt"}
        theirs["lark"] = "The grammar for this answer"
        words = rf"\"[^\"]*\"|'[^']*'(?!\w)|\b(?:{'|'.join(theirs)})\b"  # what is quoted is the client's own text
        raise type(error)(re.sub(words, lambda found: theirs.get(found[0], found[0]), str(error))) from None


class Choice(Protocol):
    """One completion, as a route spells it. A whole reply is a stream of one piece, so the two cannot differ."""

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        """A result holds what is new since the last. With `whole`, it is the only one, and gives one piece."""


class OpenAIFormat:
    def __init__(
        self, body: Sampled, choices: Sequence[Choice], model_name: str, prefix: str, kinds: tuple[str, str]
    ) -> None:
        """`prefix` starts the reply's id. `kinds` are the `object` of a whole reply and of a chunk."""
        self._choices = choices
        self._n = body.n or 1
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": model_name,
        }
        self._latest: dict[int, Json] = {}  # each choice's meta_info

    def whole(self, results: list[Result]) -> Json:
        choices = [choice for result in results for choice in self._pieces(result, whole=True)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, result: Result) -> Iterator[Json]:
        for choice in self._pieces(result, whole=False):
            usage = self._usage() if self._options.continuous_usage_stats else None
            yield self._head | {"choices": [choice], "usage": usage}

    def last_events(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        index, meta = result["index"], result["meta_info"]
        if (finish := meta["finish_reason"]) and finish["type"] == "abort":
            raise Refusal(422, finish["message"])  # not a 5xx, which clients would retry, to the same end
        self._latest[index] = meta
        for piece in self._choices[index].pieces(result, whole=whole):
            yield {"index": index, "logprobs": None, "finish_reason": None} | piece

    def _usage(self) -> Json:
        """A prompt counts once, however many choices share it."""
        firsts = [meta for index, meta in self._latest.items() if index % self._n == 0]
        prompt = sum(meta["prompt_tokens"] for meta in firsts)
        completion = sum(meta["completion_tokens"] for meta in self._latest.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(meta["cached_tokens"] for meta in firsts)},
        }


def ending(result: Result) -> Json:
    """The fields of a choice's last piece; none while it goes on."""
    finish = result["meta_info"]["finish_reason"]
    return {"finish_reason": finish["type"], "matched_stop": finish.get("matched")} if finish else {}
