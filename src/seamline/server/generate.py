"""`POST /generate`: `Engine.generate` over HTTP, as SGLang has it."""

from dataclasses import dataclass
from typing import Any

from seamline.engine.requests.intake import is_batch
from seamline.engine.requests.results import Result
from seamline.engine.requests.sampling_params import GRAMMARS
from seamline.errors import InputError
from seamline.server.logprobs import with_finite_logprobs
from seamline.server.schemas import MOST_CHOICES, MOST_TOP_LOGPROBS, GenerateRequest
from seamline.server.service import Call, Service

MOST_GRAMMARS = 16  # different ones in a request: each may take seconds to compile
_OPTIONS = GenerateRequest.model_fields.keys() - {"text", "input_ids", "sampling_params", "stream", "rid"}


def generate_call(service: Service, body: GenerateRequest) -> Call:
    if (body.text is None) == (body.input_ids is None):
        raise InputError("Give either text or input_ids.")
    batched = is_batch(body.text, body.input_ids)
    samplings = _listed(body.sampling_params or {})
    n = _largest([params.get("n") for params in samplings])
    grammars = {repr(params[key]) for params in samplings for key in GRAMMARS if params.get(key) is not None}
    for name, value, most in (
        ("n", n, MOST_CHOICES),
        ("The number of different grammars", len(grammars), MOST_GRAMMARS),
        ("top_logprobs_num", _largest(_listed(body.top_logprobs_num)), MOST_TOP_LOGPROBS),
    ):
        if value > most:
            raise InputError(f"{name} is too large. Use at most {most}.")
    prompts = len(body.text or body.input_ids or ()) if batched else 1
    service.check_size(prompts * n, max(map(len, _listed(body.text or ""))))
    images = sum(len(_listed(entry)) for entry in _listed(body.image_data) if entry is not None)
    service.check_images(images * prompts if isinstance(body.image_data, str) else images)
    options = {name: getattr(body, name) for name in _OPTIONS}
    requests = service.engine.intake.requests(body.text, body.sampling_params, body.input_ids, **options)
    return Call(requests, _Format(batched or len(requests) > 1))


@dataclass(frozen=True)
class _Format:
    """Each event holds everything so far, but for hidden states. An aborted completion is a result like any other."""

    many: bool

    def whole(self, results: list[Result]) -> object:
        spelled = [_finite({key: value for key, value in result.items() if key != "index"}) for result in results]
        return spelled if self.many else spelled[0]

    def events(self, result: Result) -> list[Result]:
        if not result["meta_info"]["finish_reason"]:  # they are megabytes, so only the last event has them
            result["meta_info"].pop("hidden_states", None)
        return [_finite(result)]

    def last_events(self) -> list[Result]:
        return []


def _finite(result: Result) -> Result:
    return result | {"meta_info": with_finite_logprobs(result["meta_info"])}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _largest(values: list[Any]) -> int:
    """What is not a number is left for the engine to refuse."""
    return max([1, *(value for value in values if isinstance(value, int))])
