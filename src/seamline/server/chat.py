"""`POST /v1/chat/completions`."""

import math
import uuid
from collections.abc import Iterator
from functools import partial

from seamline.engine.requests.detokenizer import Share, TextRules
from seamline.engine.requests.output_builder import Result
from seamline.engine.requests.request import Request
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.errors import ContextLengthError, InputError
from seamline.server.chat_format import ChatFormat
from seamline.server.chat_grammar import TurnGrammar
from seamline.server.fields import Json
from seamline.server.limits import CHOICES, TOP_LOGPROBS
from seamline.server.logprobs import OutputLogprobs, Scored, spelling
from seamline.server.openai_format import OpenAIFormat, ending, limit_length, requests_for, sampling_params
from seamline.server.reasoning import CLOSE, OPEN, ReasoningReader
from seamline.server.schemas import ChatRequest, Function
from seamline.server.service import Call, Service
from seamline.server.tool_calls import CallReader, ToolCall


class Chats:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.chat_format = ChatFormat(service.engine.tokenizer, service.options)

    def call(self, body: ChatRequest) -> Call:
        service, chat_format = self._service, self.chat_format
        CHOICES.check("n", 1 if body.n is None else body.n)
        TOP_LOGPROBS.check("top_logprobs", body.top_logprobs or 0)
        name, adapter = service.names.choose(body.model, body.lora_path)
        service.check_images(len(body.images))
        functions = _callable(body)
        text = chat_format.prompt(body, _offered(body, functions))
        service.check_size(body.n or 1, len(text))
        prompt = chat_format.tokenizer.encode(text, add_special_tokens=bool(body.add_special_tokens))
        thinking = chat_format.thinking_after(text, body)

        most_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        params = sampling_params(body, most_tokens, service.sampling_defaults)
        if thinking is None and body.wants_thinking is False and (opening := chat_format.token(OPEN)) is not None:
            params["logit_bias"] = params.get("logit_bias", {}) | {str(opening): -math.inf}
        tags = [*(chat_format.form.tags if functions else ()), *(() if thinking is False else (OPEN, CLOSE))]
        rules = TextRules(
            unskipped=frozenset(token for tag in tags if (token := chat_format.token(tag)) is not None),
            starts_text=not body.continue_final_message and body.regex is None,  # a regex may demand a first space
        )
        submit = partial(
            requests_for,
            service.engine,
            [prompt],
            text_rules=rules,
            return_logprob=bool(body.logprobs),
            top_logprobs_num=body.top_logprobs,
            lora_path=adapter,
            image_data=body.images or None,
        )
        # Beside a schema the arguments are held to their parameters too, but only a strict function's have to be.
        structured = bool(params.keys() & {"json_schema", "regex"})
        try:
            requests = submit(self._constrained(params, body, functions, thinking, structured or body.forces_call))
        except InputError as error:
            if not (structured and functions) or body.forces_call or isinstance(error, ContextLengthError):
                raise
            requests = submit(self._constrained(params, body, functions, thinking, all_strict=False))
        limit_length(requests, service.sampling_defaults.get("max_new_tokens", service.context))

        splits = thinking is not False and body.separate_reasoning is not False
        choices = [
            _Choice(
                chat_format.tokenizer,
                request,
                body,
                ReasoningReader(opened=bool(thinking)) if splits else None,
                CallReader(chat_format.form, {function.name for function in functions}) if functions else None,
            )
            for request in requests
        ]
        kinds = ("chat.completion", "chat.completion.chunk")
        return Call(requests, OpenAIFormat(body, choices, name, "chatcmpl", kinds))

    def _constrained(
        self, params: Json, body: ChatRequest, functions: list[Function], thinking: bool | None, all_strict: bool
    ) -> Json:
        """A structured answer must leave room for the reasoning before it, and for tool calls in its place."""
        schema, regex = params.get("json_schema"), params.get("regex")
        if schema is not None and regex is not None:
            raise InputError("A JSON schema and a regex cannot both hold. Give one of them.")
        structured = schema is not None or regex is not None
        has_strict = any(function.strict for function in functions)
        if not (body.forces_call or has_strict or (structured and (functions or thinking is not False))):
            return params

        grammar = TurnGrammar(self.chat_format, all_strict=all_strict)
        if body.forces_call:
            grammar.demand_calls(functions, several=body.allows_several_calls)
        else:
            if schema is not None:
                grammar.allow_json(schema)
            if regex is not None:
                grammar.allow_regex(regex)
            if functions:
                grammar.allow_calls(functions, several=body.allows_several_calls, after_text=not structured)
        return params | {"json_schema": None, "regex": None, "lark": grammar.lark(thinking)}


def _callable(body: ChatRequest) -> list[Function]:
    """The functions that `tool_choice` lets the model call."""
    functions = {tool.function.name: tool.function for tool in body.tools or ()}
    if len(functions) < len(body.tools or ()):
        raise InputError("Two tools have the same name. Give each its own.")
    chosen = list(functions) if body.chosen_functions is None else body.chosen_functions
    if not functions.keys() >= set(chosen) or (body.forces_call and not chosen):
        raise InputError("tool_choice demands a call of a function that is not in tools. List it there.")
    return [function for name, function in functions.items() if name in chosen]


def _offered(body: ChatRequest, functions: list[Function]) -> list[Json]:
    """The tools in the prompt. A forced call leaves them all there, so that a cached prefix still matches."""
    names = {function.name for function in functions}
    shown = [tool for tool in body.tools or () if body.forces_call or tool.function.name in names]
    return [tool.model_dump(exclude_none=True) for tool in shown]


class _Choice:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        body: ChatRequest,
        reasoning: ReasoningReader | None,
        calls: CallReader | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._text_rules = request.text_rules
        self._logprobs = OutputLogprobs(tokenizer, request) if request.logprobs else None
        self._body = body
        self._reasoning = reasoning
        self._calls = calls
        self._unsent_reasoning: list[str] = []
        self._begun = False

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        end = ending(result)
        delta = self._delta(result["text"], final=bool(end))
        entries = [self._entry(*pair) for pair in self._logprobs.read(result)] if self._logprobs else []
        logprobs = {"logprobs": {"content": entries, "refusal": None}} if self._logprobs else {}
        if "tool_calls" in delta and end["finish_reason"] == "stop":
            end["finish_reason"] = "tool_calls"
        if whole:
            message = {"role": "assistant", "content": None if "tool_calls" in delta else "", "refusal": None}
            yield {"message": message | delta} | logprobs | end
            return
        if not self._begun:  # as at OpenAI, the role and the end each come in a chunk of their own
            self._begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta["tool_calls"])]
        if delta or entries:
            yield {"delta": delta} | logprobs
        if end:
            yield {"delta": {}} | end

    def _delta(self, content: str, *, final: bool) -> Json:
        reasoning = ""
        calls: list[ToolCall] = []
        if self._reasoning:
            thought, content = self._reasoning.read(content, final=final)
            if self._body.include_reasoning is not False:
                self._unsent_reasoning.append(thought)
            if self._body.stream_reasoning is not False or content or final:
                reasoning, self._unsent_reasoning = "".join(self._unsent_reasoning), []
        if self._calls:
            content, calls = self._calls.read(content, final=final)
        spelled = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(call)}
            for call in calls[: None if self._body.allows_several_calls else 1]
        ]
        delta = {"reasoning_content": reasoning, "content": content, "tool_calls": spelled}
        return {key: value for key, value in delta.items() if value}

    def _entry(self, one: Scored, share: Share) -> Json:
        """A token's `bytes` are what it adds to the text, so those of all tokens join to it."""
        tokenizer, is_first = self._tokenizer, share.is_first

        def spelled(token: int, logprob: float | None) -> Json:
            hidden = self._text_rules.hides(token, tokenizer)
            data = share.data if token == one.token else b"" if hidden else tokenizer.piece(token, is_first=is_first)
            return {"token": spelling(tokenizer, token, is_first=is_first), "bytes": list(data), "logprob": logprob}

        return spelled(one.token, one.logprob) | {"top_logprobs": [spelled(*pair) for pair in one.top]}
