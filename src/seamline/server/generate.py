"""`POST /generate`: `Engine.generate` over HTTP, as SGLang has it."""

from collections import defaultdict
from itertools import chain
from typing import Any

import msgspec

from seamline.engine.api_types import Result
from seamline.engine.requests.arguments import OPTIONS, is_batch
from seamline.engine.requests.sampling_params import GRAMMAR_KEYS
from seamline.errors import InputError
from seamline.server import limits
from seamline.server.logprobs import with_finite_logprobs
from seamline.server.schemas import GenerateRequest
from seamline.server.service import Generation, Service


def prepare_generate(service: Service, body: GenerateRequest) -> Generation:
    if (body.text is None) == (body.input_ids is None):
        raise InputError("Give either text or input_ids.")
    batched = is_batch(body.text, body.input_ids)
    num_prompts = len(body.text or body.input_ids or ()) if batched else 1
    _check_limits(service, body, num_prompts)

    options = {name: getattr(body, name) for name in OPTIONS}
    requests = service.engine.prepare(body.text, body.sampling_params, body.input_ids, service.policy, **options)
    as_list = batched or len(requests) > 1
    return Generation(requests, _Formatter(as_list=as_list, incremental=bool(body.incremental_streaming_output)))


def _check_limits(service: Service, body: GenerateRequest, num_prompts: int) -> None:
    grammars: set[str] = set()
    for params in _as_list(body.sampling_params or {}):
        limits.check_completions(num_prompts, params.get("n"))
        grammars.update(repr(params[key]) for key in GRAMMAR_KEYS if params.get(key) is not None)
    if len(grammars) > limits.MAX_GRAMMARS:
        raise InputError(f"The request has {len(grammars)} different grammars. Use at most {limits.MAX_GRAMMARS}.")
    for top in _as_list(body.top_logprobs_num):
        limits.TOP_LOGPROBS.check("top_logprobs_num", top)
    for text in _as_list(body.text):
        limits.check_prompt_length(service.engine.info, text)

    if isinstance(body.image_data, str):
        num_images = num_prompts  # each of which gets this one
    else:
        num_images = sum(len(_as_list(images)) for images in _as_list(body.image_data))
    limits.check_images(service.engine, num_images)


class _Formatter:
    """An aborted completion is a result like any other."""

    def __init__(self, *, as_list: bool, incremental: bool) -> None:
        self._as_list = as_list
        self._incremental = incremental
        self._streams: defaultdict[int, _CumulativeStream] = defaultdict(_CumulativeStream)

    def whole(self, results: list[Result]) -> object:
        replies = [_with_finite_logprobs(result) for result in results]
        for reply in replies:
            del reply["index"]
        return replies if self._as_list else replies[0]

    def events(self, result: Result) -> list[Result]:
        delta = _with_finite_logprobs(result)
        if self._incremental:
            return [delta]
        return [self._streams[result["index"]].add(delta)]

    def last_events(self) -> list[Result]:
        return []


class _CumulativeStream:
    """A completion's events with everything so far. An entry is encoded once; later events only copy its bytes."""

    def __init__(self) -> None:
        self._encoded: defaultdict[str, bytearray] = defaultdict(bytearray)  # each value, without brackets or quotes
        self._hidden_states: list[list[Any]] = []  # those of each delta

    def add(self, delta: Result) -> Result:
        meta_info = dict(delta["meta_info"])
        if "hidden_states" in meta_info:  # they are megabytes, so only the last event has them
            self._hidden_states.append(meta_info.pop("hidden_states"))
            if meta_info["finish_reason"]:
                meta_info["hidden_states"] = _join_hidden_states(self._hidden_states)
        for key, value in delta["meta_info"].items():
            if key.endswith("_logprobs"):
                meta_info[key] = self._extend(key, value)
        text = self._extend("text", delta["text"])
        output_ids = self._extend("output_ids", delta["output_ids"])
        return delta | {"text": text, "output_ids": output_ids, "meta_info": meta_info}

    def _extend(self, key: str, new_part: str | list[Any]) -> msgspec.Raw:
        encoded = msgspec.json.encode(new_part)
        opening, inside, closing = encoded[:1], encoded[1:-1], encoded[-1:]
        so_far = self._encoded[key]
        if so_far and inside and isinstance(new_part, list):
            so_far += b","
        so_far += inside
        return msgspec.Raw(b"".join([opening, so_far, closing]))


def _join_hidden_states(deltas: list[list[Any]]) -> list[Any]:
    """Each delta is `[tokens, width]`, or `[layers, tokens, width]` if the request named layers."""
    numbers_or_vectors = (item for delta in deltas for outer in delta for item in outer)
    first = next(numbers_or_vectors, None)
    is_by_layer = not isinstance(first, float)
    if is_by_layer:
        return [list(chain(*layer_deltas)) for layer_deltas in zip(*deltas, strict=True)]
    return list(chain(*deltas))


def _with_finite_logprobs(result: Result) -> Result:
    return result | {"meta_info": with_finite_logprobs(result["meta_info"])}


def _as_list(value: Any) -> list[Any]:
    """For a field that takes one value, a list of them, or null."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
