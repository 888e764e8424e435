"""How the served model chats: its template, its format of tool calls, and whether it reasons."""

import json
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import read_text
from seamline.engine.engine import Engine
from seamline.errors import InputError
from seamline.server.messages import ImagePart, Message
from seamline.server.options import ServerOptions
from seamline.server.reasoning import ALREADY_THINKING, THINK_END, THINK_START, THINKING_SWITCHES
from seamline.server.schema_base import Json
from seamline.server.schemas import ChatRequest
from seamline.server.tool_calls import GRANITE, HERMES, LLAMA, TOOL_CALL_FORMATS, ToolCallFormat

# Arguments of the renderer, which a request must not reach through chat_template_kwargs.
_RESERVED_VARIABLES = {
    "self",
    "messages",
    "conversations",
    "template",
    "chat_template",
    "tools",
    "continue_final_message",
}


class Thinking(Enum):
    """Where a prompt ends, with respect to the model's block of reasoning."""

    POSSIBLE = auto()  # before it: the model may still open one
    OPEN = auto()  # inside it
    OFF = auto()  # past it, or the model does not reason


class ChatFormat:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine = engine
        self._custom_template = _read_template(options.chat_template, engine) if options.chat_template else None
        self._template = self._custom_template or _model_template(engine)
        self.tool_call_format = TOOL_CALL_FORMATS.get(options.tool_call_parser) or _format_in(self._template)
        self._starts_in_reasoning = options.reasoning_parser in ALREADY_THINKING
        if options.reasoning_parser == "auto":
            self._reasons = THINK_END in self._template or self.token_id(THINK_END) is not None
        else:
            self._reasons = options.reasoning_parser != "none"

    def token_id(self, tag: str) -> int | None:
        """The one token that spells a tag, if there is one."""
        return self._engine.token_id(tag)

    def token_ids(self, tags: Iterable[str]) -> frozenset[int]:
        """Of those tags that are one token."""
        return frozenset(token for token in map(self.token_id, tags) if token is not None)

    def render_prompt(self, body: ChatRequest, tools: list[Json]) -> str:
        """Where the template has no place for tools, or for calls made earlier, they go into the messages' text."""
        variables = _template_variables(body)
        messages = [self.message_for_template(message) for message in body.messages]
        if tools and "tools" in self._template:
            variables["tools"] = tools
        elif tools:
            instructions = _tool_instructions(tools, self.tool_call_format)
            messages[0]["content"] = _surround(messages[0]["content"], before=f"{instructions}\n\n")
        if body.continue_final_message:
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        prompt = self._engine.render_chat(messages, self._custom_template, variables)

        must_not_think = body.wants_thinking is False and not body.continue_final_message
        if must_not_think and self.thinking_after(prompt, body) is Thinking.OPEN:
            return f"{prompt}{THINK_END}\n\n"  # this template has no switch, and opens the block whatever it is told
        return prompt

    def thinking_after(self, prompt: str, body: ChatRequest) -> Thinking:
        if not self._reasons:
            return Thinking.OFF
        if body.continue_final_message:
            begun = body.messages[-1].text
            is_open = THINK_START in begun and THINK_END not in begun
            return Thinking.OPEN if is_open else Thinking.OFF
        stripped = prompt.rstrip()
        if stripped.endswith(THINK_END):
            return Thinking.OFF
        if stripped.endswith(THINK_START) or self._starts_in_reasoning:
            return Thinking.OPEN
        return Thinking.POSSIBLE

    def message_for_template(self, message: Message) -> Json:
        """As templates expect it: the content is a string unless it has images, and a call's arguments an object."""
        plain = message.model_dump(exclude_none=True, exclude={"content", "refusal", "tool_calls"})
        plain["content"] = _content_parts(message) if message.images else message.text
        if message.role == "developer" and "developer" not in self._template:
            plain["role"] = "system"
        if not message.tool_calls:
            return plain

        calls = [(call.function.name, _parsed_arguments(call.function.arguments)) for call in message.tool_calls]
        if "tool_calls" in self._template:
            plain["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call, (name, arguments) in zip(message.tool_calls, calls, strict=True)
            ]
        else:
            plain["content"] = _surround(plain["content"], after=self.tool_call_format.write(calls))
        return plain


def _template_variables(body: ChatRequest) -> Json:
    """What the request tells the template. A field and an entry of chat_template_kwargs may not disagree."""
    kwargs = body.chat_template_kwargs or {}
    reserved = kwargs.keys() & _RESERVED_VARIABLES
    if reserved:
        raise InputError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
    variables = body.model_dump(include={"reasoning_effort", "verbosity", "add_generation_prompt"}, exclude_none=True)
    for name, value in variables.items():
        if kwargs.get(name, value) != value:
            raise InputError(f"{name} in chat_template_kwargs contradicts the request's own fields. Leave one out.")
    if body.wants_thinking is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, body.wants_thinking)
    return variables | kwargs


def _content_parts(message: Message) -> list[Json]:
    """In transformers' spelling."""
    parts = message.content if isinstance(message.content, list) else []
    return [{"type": "image"} if isinstance(part, ImagePart) else {"type": "text", "text": part.text} for part in parts]


def _surround(content: str | list[Json], *, before: str = "", after: str = "") -> str | list[Json]:
    if isinstance(content, str):
        return before + content + after
    return [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]


def _model_template(engine: Engine) -> str:
    try:
        return engine.chat_template(with_tools=True)
    except InputError:  # a model without one says so when it is asked to chat
        return ""


def _read_template(path: str, engine: Engine) -> str:
    template = read_text(Path(path))
    if "messages" not in template or not engine.info.has_tokenizer:
        raise InputError(f"--chat-template {path} needs a tokenizer, and must use `messages`. Give a Jinja template.")
    try:
        engine.render_chat([{"role": "user", "content": "Hello"}], template, {})
    except InputError as error:
        raise InputError(f"--chat-template {path} does not work. {error}") from None
    return template


def _format_in(template: str) -> ToolCallFormat:
    if GRANITE.markers[0] in template:
        return GRANITE
    if "ipython" in template:  # Llama 3's role for a tool's result
        return LLAMA
    return HERMES


def _tool_instructions(tools: list[Json], call_format: ToolCallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = call_format.write([("NAME", {"ARGUMENT": "VALUE"})])
    return f"You can call these functions:\n{listed}\nTo call one, answer like this:\n{example}"


def _parsed_arguments(arguments: str | Json) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        raise InputError("The arguments of a tool call in messages are not JSON. Send the call as it came.") from None
