"""`POST /v1/chat/completions`."""

import uuid
from collections.abc import Iterator

import msgspec

from seamline.engine.requests.request import Request
from seamline.engine.requests.results import Result
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.errors import InputError
from seamline.server.chat_grammar import TurnGrammar
from seamline.server.dialect import Dialect
from seamline.server.logprobs import scored, shown_bytes, spelling
from seamline.server.openai_format import OpenAIFormat, ending, model_defaults, requests_for, sampling_params
from seamline.server.reasoning import CLOSE, ReasoningReader
from seamline.server.schemas import ChatRequest, Function, Json, Tool
from seamline.server.service import Call, Service
from seamline.server.tool_calls import CallReader, ToolCall


class Chats:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._defaults = {"max_new_tokens": None} | model_defaults(service)  # None fills the context
        self.dialect = Dialect(service.engine.tokenizer, service.options)

    def call(self, body: ChatRequest) -> Call:
        service, dialect = self._service, self.dialect
        name, adapter = service.names.choose(body.model, body.lora_path)
        service.check_images(len(body.images))
        functions = _callable(body)
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()] if functions else []
        rendered = [body.model_dump(include={"messages", "chat_template_kwargs"}, exclude_none=True), tools]
        service.check_size(body.n or 1, len(msgspec.json.encode(rendered).decode()))
        prompt = dialect.prompt(body, tools)
        thinking = dialect.thinking_after(prompt, body)

        params = sampling_params(body, self._defaults)
        if body.max_completion_tokens is not None:
            params["max_new_tokens"] = body.max_completion_tokens
        self._constrain(params, body, functions, thinking)
        markers = [*(dialect.form.markers if functions else ()), *([] if thinking is False else [CLOSE])]
        if any(map(dialect.is_special, markers)):
            params["skip_special_tokens"] = False
        requests = requests_for(
            service.engine,
            [prompt],
            params,
            return_logprob=bool(body.logprobs),
            top_logprobs_num=body.top_logprobs,
            lora_path=adapter,
            image_data=body.images or None,
        )
        splits = thinking is not False and body.separate_reasoning is not False
        choices = [
            _Choice(
                dialect.tokenizer,
                request,
                ReasoningReader(opened=bool(thinking)) if splits else None,
                CallReader(dialect.form, {function.name for function in functions}) if functions else None,
                most_calls=1 if body.parallel_tool_calls is False else None,
            )
            for request in requests
        ]
        kinds = ("chat.completion", "chat.completion.chunk")
        return Call(requests, OpenAIFormat(body, choices, name, "chatcmpl", kinds))

    def _constrain(self, params: Json, body: ChatRequest, functions: list[Function], thinking: bool | None) -> None:
        """A structured answer must leave room for the reasoning before it, and for tool calls in its place."""
        forced = body.tool_choice == "required" or isinstance(body.tool_choice, Tool)
        structured = params.keys() & {"json_schema", "regex"}
        if len(structured) > 1:
            raise InputError("A JSON schema and a regex cannot both hold. Give one of them.")
        if not forced and not (structured and (functions or thinking is not False)):
            return
        grammar = TurnGrammar(self.dialect)
        schema, regex = params.pop("json_schema", None), params.pop("regex", None)
        if schema is not None and not forced:
            grammar.allow_json(schema)
        if regex is not None and not forced:
            grammar.allow_regex(regex)
        if functions:
            several = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool)
            grammar.allow_calls(functions, several=several)
        params["lark"] = grammar.lark(thinking)


def _callable(body: ChatRequest) -> list[Function]:
    """The functions that `tool_choice` lets the model call."""
    functions = [tool.function for tool in body.tools or ()]
    if len({function.name for function in functions}) < len(functions):
        raise InputError("Two tools have the same name. Give each its own.")
    if isinstance(choice := body.tool_choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in (None, "auto", "none"):
        raise InputError("tool_choice demands a call of a function that is not in tools. List it there.")
    return [] if choice == "none" else functions


class _Choice:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        reasoning: ReasoningReader | None,
        calls: CallReader | None,
        most_calls: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._shown = shown_bytes(tokenizer, request)
        self._reasoning = reasoning
        self._calls = calls
        self._most_calls = most_calls
        self._begun = False
        self._characters = self._tokens = 0  # of the output, read so far

    def pieces(self, result: Result, *, whole: bool) -> Iterator[Json]:
        end = ending(result)
        delta = self._delta(result["text"][self._characters :], final=bool(end))
        logprobs = {"logprobs": self._logprobs(result)} if self._request.logprobs else {}
        self._characters, self._tokens = len(result["text"]), len(result["output_ids"])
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
        if delta or logprobs:
            yield {"delta": delta} | logprobs
        if end:
            yield {"delta": {}} | end

    def _delta(self, content: str, *, final: bool) -> Json:
        reasoning = ""
        calls: list[ToolCall] = []
        if self._reasoning:
            reasoning, content = self._reasoning.read(content, final=final)
        if self._calls:
            content, calls = self._calls.read(content, final=final)
        spelled = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(call)}
            for call in calls[: self._most_calls]
        ]
        delta = {"reasoning_content": reasoning, "content": content, "tool_calls": spelled}
        return {key: value for key, value in delta.items() if value}

    def _logprobs(self, result: Result) -> Json:
        """A token's `bytes` are what it adds to the text, so those of all tokens join to it."""

        def entry(token: int, logprob: float | None) -> Json:
            return {"token": spelling(self._tokenizer, token), "bytes": list(self._shown(token)), "logprob": logprob}

        content = [
            entry(one.token, one.logprob) | {"top_logprobs": [entry(*pair) for pair in one.top]}
            for one in scored(result, "output", self._tokens)
        ]
        return {"content": content, "refusal": None}
