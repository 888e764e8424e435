"""The formats in which models write tool calls, and a parser that tells calls from content."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from seamline.server.markers import split_at_marker

CLOSING_TAG = "</tool_call>"
_END_OF_CALL = re.compile(rf"(?:\s*(?:;|{CLOSING_TAG}))*(?:\s*$)?")
_JSON_DECODER = json.JSONDecoder(strict=False)  # models write raw line breaks within strings


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are JSON objects with a `name`, set between fixed texts."""

    before: str
    between: str
    after: str
    arguments_key: str
    markers: tuple[str, ...]  # any of them announces calls
    unmarked_start: str | None = None  # an answer that starts with this character may be calls without a marker

    @property
    def tags(self) -> list[str]:
        """All that the parser must see, even where the tokenizer makes them special tokens."""
        return [*self.markers, CLOSING_TAG]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Each call is a function's name and its arguments."""
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        return self.before + self.between.join(objects) + self.after


HERMES = ToolCallFormat(
    before="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    arguments_key="arguments",
    markers=("<tool_call>",),
)
LLAMA = ToolCallFormat(
    before="<|python_tag|>",
    between="; ",
    after="",
    arguments_key="parameters",
    markers=("<|python_tag|>",),
    unmarked_start="{",
)
GRANITE = ToolCallFormat(
    before="<|tool_call|>[",
    between=", ",
    after="]",
    arguments_key="arguments",
    markers=("<|tool_call|>", "<tool_call>"),
    unmarked_start="[",
)
TOOL_CALL_FORMATS = {"hermes": HERMES, "qwen": HERMES, "qwen25": HERMES, "llama3": LLAMA, "granite": GRANITE}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


class ToolCallParser:
    """Content flows until calls may begin. The rest is held to the end, so no client ever gets half a call."""

    def __init__(self, call_format: ToolCallFormat, function_names: Collection[str]) -> None:
        self._format = call_format
        self._function_names = function_names
        self._held = ""
        self._at_start = True
        self._calls_may_have_begun = False

    def read(self, new_text: str, *, final: bool) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are now certain. What is not a whole call of a known tool stays content."""
        self._held += new_text
        if self._at_start and self._held.strip():
            self._at_start = False
            self._calls_may_have_begun = self._held.lstrip()[0] == self._format.unmarked_start
        content = ""
        if not self._calls_may_have_begun:
            content, self._held, found_marker = split_at_marker(self._held, self._format.markers, final=final)
            self._calls_may_have_begun = found_marker
        if not final:
            return content, []
        further_content, calls = self._parse(self._held)
        return content + further_content, calls

    def _parse(self, text: str) -> tuple[str, list[ToolCall]]:
        content = ""
        calls = []
        while text:
            try:
                new_calls, text = self._parse_calls_at_start(text)
                calls += new_calls
            except (ValueError, RecursionError):  # it is content, up to the next marker
                past_first_character = len(text) - len(text.lstrip()) + 1
                before_marker, rest, _ = split_at_marker(text[past_first_character:], self._format.markers, final=True)
                content += text[:past_first_character] + before_marker
                text = rest
        return content, calls

    def _parse_calls_at_start(self, text: str) -> tuple[list[ToolCall], str]:
        """One call or a list of them, perhaps after a marker; and the text that follows."""
        text = text.lstrip()
        for marker in self._format.markers:
            text = text.removeprefix(marker).lstrip()
        value, end = _JSON_DECODER.raw_decode(text)
        objects = value if isinstance(value, list) and value else [value]
        calls = [self._as_call(call) for call in objects]
        return calls, _END_OF_CALL.sub("", text[end:], count=1)

    def _as_call(self, value: object) -> ToolCall:
        if not isinstance(value, dict):
            raise ValueError("not an object")
        name = value.get("name")
        if not isinstance(name, str) or name not in self._function_names:
            raise ValueError("not a call of a known tool")
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        # Infinities and lone surrogates raise ValueErrors here, and could not be sent.
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        return ToolCall(name, encoded.decode())
