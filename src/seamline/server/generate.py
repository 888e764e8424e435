"""`POST /generate`: `Engine.generate` over HTTP, as SGLang has it."""

from collections import defaultdict
from itertools import chain
from typing import Any

import msgspec

from seamline.engine.requests.output_builder import Result
from seamline.engine.requests.parser import OPTIONS, is_batch
from seamline.engine.requests.request import Request
from seamline.engine.requests.sampling_params import GRAMMARS
from seamline.errors import InputError
from seamline.server.limits import CHOICES, TOP_LOGPROBS
from seamline.server.logprobs import with_finite_logprobs
from seamline.server.schemas import GenerateRequest
from seamline.server.service import Call, Service

MOST_GRAMMARS = 16  # different ones in a request: each may take seconds to compile


def generate_call(service: Service, body: GenerateRequest) -> Call:
    if (body.text is None) == (body.input_ids is None):
        raise InputError("Give either text or input_ids.")
    batched = is_batch(body.text, body.input_ids)
    samplings = _listed(body.sampling_params or {})
    n = _largest([params.get("n") for params in samplings])
    grammars = {repr(params[key]) for params in samplings for key in GRAMMARS if params.get(key) is not None}
    CHOICES.check("n", n)
    TOP_LOGPROBS.check("top_logprobs_num", _largest(_listed(body.top_logprobs_num)))
    if len(grammars) > MOST_GRAMMARS:
        raise InputError(f"The number of different grammars is too large. Use at most {MOST_GRAMMARS}.")
    prompts = len(body.text or body.input_ids or ()) if batched else 1
    service.check_size(prompts * n, max(map(len, _listed(body.text or ""))))
    images = sum(len(_listed(entry)) for entry in _listed(body.image_data) if entry is not None)
    service.check_images(images * prompts if isinstance(body.image_data, str) else images)
    options = {name: getattr(body, name) for name in OPTIONS}
    requests = service.engine.parser.requests(body.text, body.sampling_params, body.input_ids, **options)
    return Call(requests, _Format(requests, batched=batched, incremental=bool(body.incremental_streaming_output)))


class _Format:
    """An aborted completion is a result like any other."""

    def __init__(self, requests: list[Request], *, batched: bool, incremental: bool) -> None:
        self._many = batched or len(requests) > 1
        self._incremental = incremental
        self._so_far = [_SoFar(bool(one.hidden_states and one.hidden_states.listed)) for one in requests]

    def whole(self, results: list[Result]) -> object:
        spelled = [_finite({key: value for key, value in result.items() if key != "index"}) for result in results]
        return spelled if self._many else spelled[0]

    def events(self, result: Result) -> list[Result]:
        new = _finite(result)
        return [new if self._incremental else self._so_far[result["index"]].add(new)]

    def last_events(self) -> list[Result]:
        return []


class _SoFar:
    """A completion's events with everything so far. An entry is encoded once; later events only copy its bytes."""

    def __init__(self, lists_layers: bool) -> None:
        self._lists_layers = lists_layers  # whether its hidden states are a list for each layer
        self._encoded: defaultdict[str, bytearray] = defaultdict(bytearray)  # each value, without its brackets
        self._hidden_states: list[list[Any]] = []  # those of each result

    def add(self, result: Result) -> Result:
        meta_info = dict(result["meta_info"])
        if "hidden_states" in meta_info:  # they are megabytes, so only the last event has them
            self._hidden_states.append(meta_info.pop("hidden_states"))
            if meta_info["finish_reason"]:
                meta_info["hidden_states"] = self._all_hidden_states()
        meta_info |= {key: self._grown(key, value) for key, value in meta_info.items() if key.endswith("_logprobs")}
        return (
            result | {key: self._grown(key, result[key]) for key in ("text", "output_ids")} | {"meta_info": meta_info}
        )

    def _grown(self, key: str, fresh: str | list[Any]) -> msgspec.Raw:
        encoded, so_far = msgspec.json.encode(fresh), self._encoded[key]
        if so_far and fresh and isinstance(fresh, list):
            so_far += b","
        so_far += encoded[1:-1]
        return msgspec.Raw(b"".join([encoded[:1], so_far, encoded[-1:]]))

    def _all_hidden_states(self) -> list[Any]:
        if self._lists_layers:
            return [list(chain(*layer)) for layer in zip(*self._hidden_states, strict=True)]
        return list(chain(*self._hidden_states))


def _finite(result: Result) -> Result:
    return result | {"meta_info": with_finite_logprobs(result["meta_info"])}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _largest(values: list[Any]) -> int:
    """What is not a number is left for the engine to refuse."""
    return max([1, *(value for value in values if isinstance(value, int))])
