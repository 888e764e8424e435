"""The envelope that the replies of OpenAI's two routes share: an id, choices and usage."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Protocol

from seamline.engine.api_types import Result
from seamline.server.http_errors import ApiError
from seamline.server.schema_base import Json
from seamline.server.schemas import OpenAIRequest, StreamOptions


class ChoiceWriter(Protocol):
    """Writes one completion as its route does. A whole reply is a stream of one chunk, so the two cannot differ."""

    def chunks(self, result: Result, *, whole: bool) -> Iterator[Json]:
        """A result holds what is new since the last. With `whole`, it is the only one, and gives one chunk."""


class OpenAIFormatter:
    def __init__(
        self, body: OpenAIRequest, choices: Sequence[ChoiceWriter], *, model_name: str, id_prefix: str, object_name: str
    ) -> None:
        self._choices = choices
        self._n = body.n or 1
        self._stream_options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": model_name,
        }
        self._latest_meta_info: dict[int, Json] = {}  # of each choice

    def whole(self, results: list[Result]) -> Json:
        choices: list[Json] = []
        for result in results:
            choices += self._choice_chunks(result, whole=True)
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def events(self, result: Result) -> Iterator[Json]:
        for choice in self._choice_chunks(result, whole=False):
            usage = self._usage() if self._stream_options.continuous_usage_stats else None
            yield self._envelope | {"choices": [choice], "usage": usage}

    def last_events(self) -> list[Json]:
        if not self._stream_options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self._usage()}]

    def _choice_chunks(self, result: Result, *, whole: bool) -> Iterator[Json]:
        index = result["index"]
        meta_info = result["meta_info"]
        finish_reason = meta_info["finish_reason"]
        if finish_reason and finish_reason["type"] == "abort":
            raise ApiError(422, finish_reason["message"])  # not a 5xx, which clients would retry, to the same end
        self._latest_meta_info[index] = meta_info
        for chunk in self._choices[index].chunks(result, whole=whole):
            yield {"index": index, "logprobs": None, "finish_reason": None} | chunk

    def _usage(self) -> Json:
        prompt_tokens = cached_tokens = completion_tokens = 0
        for index, meta_info in self._latest_meta_info.items():
            completion_tokens += meta_info["completion_tokens"]
            if index % self._n == 0:  # a prompt counts once, however many choices share it
                prompt_tokens += meta_info["prompt_tokens"]
                cached_tokens += meta_info["cached_tokens"]
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def finish_fields(result: Result) -> Json:
    """Those of a choice's last chunk; none while it goes on."""
    finish_reason = result["meta_info"]["finish_reason"]
    if not finish_reason:
        return {}
    return {"finish_reason": finish_reason["type"], "matched_stop": finish_reason.get("matched")}
