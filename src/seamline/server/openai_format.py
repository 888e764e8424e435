"""What completions and chats share: sampling fields on the way in, and choices and usage on the way out."""

import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from seamline.engine.engine import Engine
from seamline.engine.requests.request import Request
from seamline.engine.requests.results import Result
from seamline.engine.requests.sampling_params import SamplingParams
from seamline.errors import InputError
from seamline.server.refusals import Refusal
from seamline.server.schemas import Json, Sampled, StreamOptions
from seamline.server.service import Service

_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_NOT_SAMPLING = {"lora_path", "model", "response_format", "rid", "stream", "stream_options", "user"}
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def model_defaults(service: Service) -> Json:
    """The sampling that the model's makers recommend in generation_config.json."""
    if service.options.sampling_defaults != "model":
        return {}
    deployment = service.engine.deployment
    defaults = {key: value for key in _MODEL_DEFAULTS if (value := deployment.config.generation.get(key)) is not None}
    if defaults.get("top_k") == 0:  # transformers' spelling of "all"
        del defaults["top_k"]
    try:
        SamplingParams.parse(defaults, deployment.decoder.vocabulary)
    except InputError as error:
        raise InputError(f"In generation_config.json, {error} Or pass --sampling-defaults openai.") from None
    return defaults


def sampling_params(body: Sampled, defaults: Mapping[str, Any]) -> Json:
    """The request's sampling fields, as the engine spells them."""
    given = {name: getattr(body, name) for name in Sampled.model_fields if name not in _NOT_SAMPLING}
    params = {**defaults, **{_RENAMED.get(name, name): value for name, value in given.items() if value is not None}}
    wanted = body.response_format
    if wanted and wanted.type != "text":
        if "json_schema" in params:
            raise InputError("Give response_format or json_schema, not both.")
        named = wanted.json_schema if wanted.type == "json_schema" else None
        params["json_schema"] = named.schema_ if named else {"type": "object"}
    return params


def requests_for(engine: Engine, prompts: Sequence[str | list[int]], params: Json, **options: Any) -> list[Request]:
    """The engine's requests. Its complaints come back in the names that the client used."""
    given = prompts if len(prompts) > 1 else prompts[0]
    text, ids = (given, None) if isinstance(prompts[0], str) else (None, given)
    try:
        return engine.intake.requests(text, params, ids, **options)
    except InputError as error:
        theirs = {ours: name for name, ours in _RENAMED.items()} | {"input_ids": "prompt"}
        theirs["lark"] = "The grammar for this answer"
        words = rf"\"[^\"]*\"|'[^']*'(?!\w)|\b(?:{'|'.join(theirs)})\b"  # what is quoted is the client's own text
        raise InputError(re.sub(words, lambda found: theirs.get(found[0], found[0]), str(error))) from None


class Choice(Protocol):
    """One completion, as a route spells it. A whole reply is a stream of one piece, so the two cannot differ."""

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        """What has come since the last result. With `whole`, the result is the only one, and there is one piece."""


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
