"""`POST /v1/completions`."""

from collections.abc import Iterator
from typing import cast

from seamline.engine.requests.detokenizer import Detokenizer, TextRules
from seamline.engine.requests.output_builder import Result
from seamline.engine.requests.request import Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.server.fields import Json
from seamline.server.limits import CHOICES, TOP_LOGPROBS
from seamline.server.logprobs import OutputLogprobs, Scored, scored, spelling
from seamline.server.openai_format import OpenAIFormat, ending, limit_length, requests_for, sampling_params
from seamline.server.schemas import CompletionRequest
from seamline.server.service import Call, Service

DEFAULT_TOKENS = 16  # OpenAI's


class Completions:
    def __init__(self, service: Service) -> None:
        self._service = service

    def call(self, body: CompletionRequest) -> Call:
        service, n = self._service, CHOICES.check("n", 1 if body.n is None else body.n)
        TOP_LOGPROBS.check("logprobs", body.logprobs or 0)
        batched = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts = cast(list[str | list[int]], body.prompt if batched else [body.prompt])
        service.check_size(len(prompts) * n, max(len(one) if isinstance(one, str) else 0 for one in prompts))
        name, adapter = service.names.choose(body.model, body.lora_path)
        wants_logprobs = body.logprobs is not None
        requests = requests_for(
            service.engine,
            prompts,
            sampling_params(body, body.max_tokens, service.sampling_defaults),
            TextRules(),
            return_logprob=wants_logprobs,
            top_logprobs_num=body.logprobs,
            logprob_start_len=0 if body.echo else -1,
            lora_path=adapter,
            add_special_tokens=body.add_special_tokens,
        )
        limit_length(requests, min(DEFAULT_TOKENS, service.sampling_defaults.get("max_new_tokens", DEFAULT_TOKENS)))
        tokenizer = service.engine.tokenizer
        echoes = [_Echo(tokenizer, prompt if body.echo else [], body.add_special_tokens) for prompt in prompts]
        if body.echo and wants_logprobs:
            for echo in echoes:
                echo.locate_tokens()
        choices = [_Choice(tokenizer, request, echoes[index // n]) for index, request in enumerate(requests)]
        kind = "text_completion"
        return Call(requests, OpenAIFormat(body, choices, name, "cmpl", (kind, kind)))


class _Echo:
    """A prompt as its choices repeat it: a text as it came, and ids as they decode."""

    def __init__(self, tokenizer: Tokenizer, prompt: str | list[int], add_special_tokens: bool | None) -> None:
        self.places: list[tuple[int, bool]] = []  # each token's offset, and whether it starts a text
        self._tokenizer = tokenizer
        self._add_special_tokens = add_special_tokens is not False
        self._is_text = isinstance(prompt, str)
        if isinstance(prompt, str):
            self.text = prompt
        else:
            detokenizer = Detokenizer(tokenizer, TextRules(skip_special=False, starts_text=True))
            for token in prompt:
                detokenizer.add(token)
            detokenizer.finish()
            self.text = detokenizer.take_text()
            self.places = [(share.offset, share.is_first) for share in detokenizer.take_shares()]

    def locate_tokens(self) -> None:
        """What the tokenizer added to a text, such as a BOS or a first space, takes no room in it."""
        if self._is_text:
            offsets = self._tokenizer.offsets(self.text, add_special_tokens=self._add_special_tokens)
            self.places = [(offset, not self.text.startswith(" ", offset)) for offset in offsets]


class _Choice:
    def __init__(self, tokenizer: Tokenizer, request: Request, echo: _Echo) -> None:
        self._tokenizer = tokenizer
        self._logprobs = OutputLogprobs(tokenizer, request) if request.logprobs else None
        self._echo = echo
        self._begun = False

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        text = ("" if self._begun else self._echo.text) + result["text"]
        piece = {"text": text} | ending(result)
        tokens = []
        if self._logprobs:
            if not self._begun:
                tokens = [(one, *place) for one, place in zip(scored(result, "input"), self._echo.places, strict=True)]
            start = len(self._echo.text)
            tokens += [(one, start + share.offset, share.is_first) for one, share in self._logprobs.read(result)]
        self._begun = True
        if text or tokens or len(piece) > 1:
            yield piece | ({"logprobs": self._spelled(tokens)} if self._logprobs else {})

    def _spelled(self, tokens: list[tuple[Scored, int, bool]]) -> Json:
        return {
            "tokens": [spelling(self._tokenizer, one.token, is_first=is_first) for one, _, is_first in tokens],
            "token_logprobs": [one.logprob for one, _, _ in tokens],
            "top_logprobs": [None if one.logprob is None else self._top(one, is_first) for one, _, is_first in tokens],
            "text_offset": [offset for _, offset, _ in tokens],
        }

    def _top(self, one: Scored, is_first: bool) -> dict[str, float | None]:
        """The likeliest tokens and, as at OpenAI, the chosen one. Of two with one spelling, the likelier stays."""
        top: dict[str, float | None] = {}
        for token, logprob in [*one.top, (one.token, one.logprob)]:
            top.setdefault(spelling(self._tokenizer, token, is_first=is_first and token == one.token), logprob)
        return top
