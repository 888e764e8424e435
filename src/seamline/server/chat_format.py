"""How the served model chats: its template, its form of tool calls, and whether it reasons."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import read_text
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.errors import InputError
from seamline.server.fields import Json
from seamline.server.messages import ImagePart, Message
from seamline.server.options import Options
from seamline.server.reasoning import ALREADY_THINKING, CLOSE, OPEN
from seamline.server.schemas import ChatRequest
from seamline.server.tool_calls import FORMS, GRANITE, HERMES, LLAMA, Form

# Arguments of the renderer, which a request must not reach through chat_template_kwargs.
_RESERVED = {"self", "messages", "conversations", "template", "chat_template", "tools", "continue_final_message"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # as Qwen's and GLM's templates name it, and DeepSeek's and Kimi's


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self.tokenizer = tokenizer
        self._own_template = _read_template(options.chat_template, tokenizer) if options.chat_template else None
        self._template = self._own_template or ""
        with suppress(InputError):  # a model without one says so when it is asked to chat
            self._template = self._template or tokenizer.chat_template(with_tools=True)
        self._parser = options.reasoning_parser
        self.form = FORMS.get(options.tool_call_parser) or _form_in(self._template)
        if self._parser == "auto":
            self.reasons = CLOSE in self._template or self.token(CLOSE) is not None
        else:
            self.reasons = self._parser != "none"

    def token(self, text: str) -> int | None:
        """The one token that spells `text`, if there is one."""
        return self.tokenizer.require("Chats").token_to_id(text) if self.tokenizer.usable else None

    def prompt(self, body: ChatRequest, tools: list[Json]) -> str:
        """Where the template has no place for tools, or for calls made earlier, they go into the messages' text."""
        variables = _variables(body)
        messages = [self.for_template(message) for message in body.messages]
        if tools and "tools" in self._template:
            variables["tools"] = tools
        elif tools:
            messages[0]["content"] = _between(f"{_offer(tools, self.form)}\n\n", messages[0]["content"], "")
        if body.continue_final_message:
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        prompt = self.tokenizer.render_chat(messages, self._own_template, variables)
        if body.wants_thinking is False and not body.continue_final_message and self.thinking_after(prompt, body):
            return f"{prompt}{CLOSE}\n\n"  # this template has no switch, and opens the block whatever it is told
        return prompt

    def thinking_after(self, prompt: str, body: ChatRequest) -> bool | None:
        """Whether the prompt ends inside a block of reasoning, or past it; None if the model may still open one."""
        if not self.reasons:
            return False
        if body.continue_final_message:
            begun = body.messages[-1].text
            return OPEN in begun and CLOSE not in begun
        if prompt.rstrip().endswith(CLOSE):
            return False
        return True if prompt.rstrip().endswith(OPEN) or self._parser in ALREADY_THINKING else None

    def for_template(self, message: Message) -> Json:
        """As templates expect it: the content is a string unless it has images, and a call's arguments an object."""
        plain = message.model_dump(exclude_none=True, exclude={"content", "refusal", "tool_calls"})
        plain["content"] = _parts(message) if message.images else message.text
        if message.role == "developer" and "developer" not in self._template:
            plain["role"] = "system"
        calls = [(call.function.name, _arguments(call.function.arguments)) for call in message.tool_calls or ()]
        if message.tool_calls and "tool_calls" in self._template:
            plain["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call, (name, arguments) in zip(message.tool_calls, calls, strict=True)
            ]
        elif calls:
            plain["content"] = _between("", plain["content"], self.form.write(calls))
        return plain


def _variables(body: ChatRequest) -> Json:
    """What the request tells the template. A field and an entry of chat_template_kwargs may not disagree."""
    given = body.chat_template_kwargs or {}
    if reserved := given.keys() & _RESERVED:
        raise InputError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
    fields = body.model_dump(include={"reasoning_effort", "verbosity", "add_generation_prompt"}, exclude_none=True)
    if body.wants_thinking is not None:
        fields |= dict.fromkeys(_THINKING_SWITCHES, body.wants_thinking)
    elif body.reasoning_effort and not given.keys() & _THINKING_SWITCHES:
        fields |= dict.fromkeys(_THINKING_SWITCHES, True)  # some templates think only when they are told to
    for name in fields.keys() & given.keys():
        if fields[name] != given[name]:
            raise InputError(f"{name} in chat_template_kwargs contradicts the request's own fields. Leave one out.")
    return fields | given


def _parts(message: Message) -> list[Json]:
    """In transformers' spelling."""
    parts = message.content if isinstance(message.content, list) else []
    return [{"type": "image"} if isinstance(part, ImagePart) else {"type": "text", "text": part.text} for part in parts]


def _between(before: str, content: str | list[Json], after: str) -> str | list[Json]:
    if isinstance(content, str):
        return before + content + after
    return [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]


def _read_template(name: str, tokenizer: Tokenizer) -> str:
    template = read_text(Path(name))
    if "messages" not in template or not tokenizer.usable:
        raise InputError(f"--chat-template {name} needs a tokenizer, and must use `messages`. Give a Jinja template.")
    try:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}], template=template)
    except InputError as error:
        raise InputError(f"--chat-template {name} does not work. {error}") from None
    return template


def _form_in(template: str) -> Form:
    if GRANITE.markers[0] in template:
        return GRANITE
    return LLAMA if "ipython" in template else HERMES  # Llama 3's role for a tool's result


def _offer(tools: list[Json], form: Form) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("NAME", {"ARGUMENT": "VALUE"})])
    return f"You can call these functions:\n{listed}\nTo call one, answer like this:\n{example}"


def _arguments(given: str | Json) -> Any:
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise InputError("The arguments of a tool call in messages are not JSON. Send the call as it came.") from None
