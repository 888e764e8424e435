"""Writes one completion of a chat as OpenAI's message, or as its deltas: reasoning, content, calls and logprobs."""

import uuid
from collections.abc import Iterator

from seamline.engine.api_types import RequestHandle, Result, TokenText
from seamline.engine.engine import Engine
from seamline.server.logprobs import OutputLogprobs, TokenLogprobs, token_string
from seamline.server.openai_reply import finish_fields
from seamline.server.reasoning import ReasoningParser
from seamline.server.schema_base import Json
from seamline.server.schemas import ChatRequest
from seamline.server.tool_calls import ToolCall, ToolCallParser


class ChatChoice:
    def __init__(
        self,
        engine: Engine,
        request: RequestHandle,
        body: ChatRequest,
        reasoning_parser: ReasoningParser | None,
        tool_call_parser: ToolCallParser | None,
    ) -> None:
        self._engine = engine
        self._body = body
        self._reasoning_parser = reasoning_parser
        self._tool_call_parser = tool_call_parser
        self._logprobs = OutputLogprobs(engine.token_aligner(request)) if body.logprobs else None
        self._unsent_reasoning: list[str] = []
        self._sent_role = False

    def chunks(self, result: Result, *, whole: bool) -> Iterator[Json]:
        finish = finish_fields(result)
        delta = self._delta(result["text"], final=bool(finish))
        has_calls = "tool_calls" in delta  # which come only with the last result
        if has_calls and finish["finish_reason"] == "stop":
            finish["finish_reason"] = "tool_calls"
        entries = []
        logprobs_field = {}
        if self._logprobs:
            entries = [self._logprob_entry(self._logprobs, *token) for token in self._logprobs.take(result)]
            logprobs_field = {"logprobs": {"content": entries, "refusal": None}}

        if whole:
            empty_message = {"role": "assistant", "content": None if has_calls else "", "refusal": None}
            yield {"message": empty_message | delta} | logprobs_field | finish
            return

        # As at OpenAI, the role and the end each come in a chunk of their own.
        if not self._sent_role:
            self._sent_role = True
            yield {"delta": {"role": "assistant", "content": ""}}
        if has_calls:
            delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta["tool_calls"])]
        if delta or entries:
            yield {"delta": delta} | logprobs_field
        if finish:
            yield {"delta": {}} | finish

    def _delta(self, text: str, *, final: bool) -> Json:
        """The parts of the message that this new text makes certain. Empty ones are left out."""
        reasoning, content = self._split_reasoning(text, final=final)
        calls: list[ToolCall] = []
        if self._tool_call_parser:
            content, calls = self._tool_call_parser.read(content, final=final)

        delta: Json = {}
        if reasoning:
            delta["reasoning_content"] = reasoning
        if content:
            delta["content"] = content
        if calls:
            allowed_calls = calls if self._body.allows_several_calls else calls[:1]
            delta["tool_calls"] = [_call_as_json(call) for call in allowed_calls]
        return delta

    def _split_reasoning(self, text: str, *, final: bool) -> tuple[str, str]:
        """The reasoning to send now, and the rest of the text."""
        if not self._reasoning_parser:
            return "", text
        new_reasoning, content = self._reasoning_parser.read(text, final=final)
        if self._body.include_reasoning is not False:
            self._unsent_reasoning.append(new_reasoning)
        is_over = bool(content) or final
        if self._body.stream_reasoning is False and not is_over:
            return "", content
        reasoning = "".join(self._unsent_reasoning)
        self._unsent_reasoning.clear()
        return reasoning, content

    def _logprob_entry(self, logprobs: OutputLogprobs, chosen: TokenLogprobs, chosen_text: TokenText) -> Json:
        """A token's `bytes` are what it adds to the text, so those of all tokens join to it."""
        is_first = chosen_text.is_first

        def describe(token: int, logprob: float | None) -> Json:
            if token == chosen.token:
                data = chosen_text.data
            elif logprobs.aligner.hides(token):
                data = b""
            else:
                data = self._engine.token_bytes(token, is_first=is_first)
            string = token_string(self._engine, token, is_first=is_first)
            return {"token": string, "bytes": list(data), "logprob": logprob}

        top = [describe(token, logprob) for token, logprob in chosen.top]
        return describe(chosen.token, chosen.logprob) | {"top_logprobs": top}


def _call_as_json(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
