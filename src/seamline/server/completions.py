"""`POST /v1/completions`."""

import codecs
from collections.abc import Iterator
from typing import cast

from seamline.engine.requests.request import Request
from seamline.engine.requests.results import Result
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.server.logprobs import Scored, scored, shown_bytes, spelling
from seamline.server.openai_format import OpenAIFormat, ending, model_defaults, requests_for, sampling_params
from seamline.server.schemas import CompletionRequest, Json
from seamline.server.service import Call, Service

DEFAULT_TOKENS = 16  # OpenAI's

_Decoder = codecs.getincrementaldecoder("utf-8")


class Completions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._defaults = {"max_new_tokens": DEFAULT_TOKENS} | model_defaults(service)

    def call(self, body: CompletionRequest) -> Call:
        service, n = self._service, body.n or 1
        batched = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts = cast(list[str | list[int]], body.prompt if batched else [body.prompt])
        service.check_size(len(prompts) * n, max(len(one) if isinstance(one, str) else 0 for one in prompts))
        name, adapter = service.names.choose(body.model, body.lora_path)
        requests = requests_for(
            service.engine,
            prompts,
            sampling_params(body, self._defaults),
            return_logprob=body.logprobs is not None,
            top_logprobs_num=body.logprobs,
            logprob_start_len=0 if body.echo else -1,
            lora_path=adapter,
        )
        choices = [
            _Choice(service.engine.tokenizer, request, prompts[index // n] if body.echo else "")
            for index, request in enumerate(requests)
        ]
        kind = "text_completion"
        return Call(requests, OpenAIFormat(body, choices, name, "cmpl", (kind, kind)))


class _Choice:
    def __init__(self, tokenizer: Tokenizer, request: Request, echo: str | list[int]) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._shown = shown_bytes(tokenizer, request)
        self._echo = echo if isinstance(echo, str) else b"".join(map(tokenizer.piece, echo)).decode(errors="replace")
        self._begun = False
        self._characters = self._tokens = 0  # of the output, sent so far
        self._offset = len(self._echo)  # where the next token's text starts
        self._decoder = _Decoder("replace")

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        text = ("" if self._begun else self._echo) + result["text"][self._characters :]
        piece = {"text": text} | ending(result)
        if self._request.logprobs:
            piece["logprobs"] = self._logprobs(result)
        self._begun, self._characters, self._tokens = True, len(result["text"]), len(result["output_ids"])
        if text or len(piece) > 1:
            yield piece

    def _logprobs(self, result: Result) -> Json:
        tokens = [] if self._begun else scored(result, "input")
        offsets = list(self._prompt_offsets(tokens))
        for one in scored(result, "output", self._tokens):
            tokens.append(one)
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._shown(one.token)))
        return {
            "tokens": [spelling(self._tokenizer, one.token) for one in tokens],
            "token_logprobs": [one.logprob for one in tokens],
            "top_logprobs": [None if one.logprob is None else self._top(one) for one in tokens],
            "text_offset": offsets,
        }

    def _top(self, one: Scored) -> dict[str, float | None]:
        """The likeliest tokens and, as at OpenAI, the chosen one. Of two with one spelling, the likelier stays."""
        top: dict[str, float | None] = {}
        for token, logprob in [*one.top, (one.token, one.logprob)]:
            top.setdefault(spelling(self._tokenizer, token), logprob)
        return top

    def _prompt_offsets(self, tokens: list[Scored]) -> Iterator[int]:
        """What the tokenizer added to the prompt, such as a BOS or a first space, takes no room in it."""
        decoder, offset = _Decoder("replace"), 0
        for one in tokens:
            yield offset
            text = decoder.decode(self._tokenizer.piece(one.token))
            offset += next((len(t) for t in (text, text.removeprefix(" ")) if self._echo.startswith(t, offset)), 0)
