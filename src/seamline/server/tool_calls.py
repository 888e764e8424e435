"""The forms in which models write tool calls, and a reader that tells calls from content."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from seamline.server.markers import cut

TAG = re.compile(r"(<[^<>]+>)")
CLOSING_TAG = "</tool_call>"
_GAP = re.compile(rf"(?:\s*(?:;|{CLOSING_TAG}))*(?:\s*$)?")  # what ends a call
_decode = json.JSONDecoder(strict=False).raw_decode  # models write raw line breaks within strings


@dataclass(frozen=True)
class Form:
    """Calls are JSON objects with a `name`, set between fixed texts."""

    before: str
    between: str
    after: str
    arguments_key: str
    markers: tuple[str, ...]  # any of them announces calls
    bare: str | None = None  # an answer that starts so may be calls without a marker

    @property
    def tags(self) -> list[str]:
        """All that the reader must see, even where the tokenizer makes them special tokens."""
        return [*self.markers, CLOSING_TAG]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        return self.before + self.between.join(objects) + self.after


HERMES = Form("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "arguments", ("<tool_call>",))
LLAMA = Form("<|python_tag|>", "; ", "", "parameters", ("<|python_tag|>",), bare="{")
GRANITE = Form("<|tool_call|>[", ", ", "]", "arguments", ("<|tool_call|>", "<tool_call>"), bare="[")
FORMS = {"hermes": HERMES, "qwen": HERMES, "qwen25": HERMES, "llama3": LLAMA, "granite": GRANITE}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


class CallReader:
    """Content flows until calls may begin. The rest is held to the end, so no client ever gets half a call."""

    def __init__(self, form: Form, names: Collection[str]) -> None:
        self._form = form
        self._names = names
        self._held = ""
        self._at_start = True
        self._holding = False

    def read(self, fresh: str, *, final: bool) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are now certain. What is not a whole call of a known tool stays content."""
        self._held += fresh
        content = ""
        if self._at_start and (start := self._held.lstrip()):
            self._at_start, self._holding = False, start[0] == self._form.bare
        if not self._holding:
            content, self._held, self._holding = cut(self._held, self._form.markers, final=final)
        if not final:
            return content, []
        rest, calls = self._held, []
        while rest:
            if found := self._calls_at_start(rest):
                calls += found[0]
                rest = found[1]
            else:  # pass on to the next marker
                skipped = len(rest) - len(rest.lstrip()) + 1
                text, later, _ = cut(rest[skipped:], self._form.markers, final=True)
                content, rest = content + rest[:skipped] + text, later
        return content, calls

    def _calls_at_start(self, text: str) -> tuple[list[ToolCall], str] | None:
        """One call or a list of them, perhaps after a marker; and the text that follows."""
        text = text.lstrip()
        for marker in self._form.markers:
            text = text.removeprefix(marker).lstrip()
        try:
            value, end = _decode(text)
            calls = [self._call(one) for one in (value if isinstance(value, list) and value else [value])]
        except (ValueError, RecursionError):
            return None
        return calls, _GAP.sub("", text[end:], count=1)

    def _call(self, value: object) -> ToolCall:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            raise ValueError("not a call of a known tool")
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        # Infinities and lone surrogates raise ValueErrors here, and could not be sent.
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode())
