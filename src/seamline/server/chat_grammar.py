"""A grammar for a whole turn, in llguidance's Lark: reasoning if any, then tool calls or an answer."""

import json
import re
from collections.abc import Sequence
from typing import Any

from seamline.engine.requests.grammar_source import JSON_SPACING
from seamline.errors import InputError
from seamline.server.chat_format import ChatFormat
from seamline.server.fields import Json
from seamline.server.reasoning import CLOSE, OPEN
from seamline.server.schemas import Function
from seamline.server.tool_calls import CLOSING_TAG, TAG

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
# The lexer never goes back. So a call, which may start as a JSON answer does, is cut into the same lexemes as JSON.
_BLANK = r"[ \n]"  # `\s` would also match Unicode's spaces, which JSON does not allow
_COLON, _COMMA, _SPACE = "/: ?/", f"/,{_BLANK}{{0,2}}/", f"/{_BLANK}{{1,2}}/?"


class TurnGrammar:
    """A function's arguments must fit its parameters if it is `strict`, or if `all_strict`."""

    def __init__(self, chat_format: ChatFormat, *, all_strict: bool) -> None:
        self._chat_format = chat_format
        self._all_strict = all_strict
        self._rules: list[str] = []
        self._answers: list[str] = []

    def allow_json(self, schema: str | Json) -> None:
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
        except (ValueError, RecursionError) as error:
            raise InputError(f"json_schema is not JSON: {error}. Give a JSON schema.") from None
        if not isinstance(parsed, dict):
            raise InputError("json_schema must be a JSON object. Give a JSON schema.")
        self._answers.append(self._json(parsed))

    def allow_regex(self, regex: str) -> None:
        self._answers.append(self._rule(_regex(f"(?:{regex})")))

    def demand_calls(self, functions: Sequence[Function], *, several: bool) -> None:
        """In the form that the model's template shows, since it must be led there."""
        form, calls = self._chat_format.form, []
        for function in functions:
            head = f'{{"name": {_quoted(function.name)}, "{form.arguments_key}": '
            calls.append(f'{_quoted(head)} {self._arguments(function)} "}}"')
        call = self._rule(" | ".join(calls))
        # Hermes's `between` starts as its `after` does. The lexer never goes back, so each tag is a lexeme apart.
        more = f"({self._text(form.between)} {call})*" if several else ""
        self._answers.append(f"{self._text(form.before)} {call} {more} {self._text(form.after)}")

    def allow_calls(self, functions: Sequence[Function], *, several: bool, after_text: bool) -> None:
        """In every form that `CallReader` reads. With `after_text`, free text may come first, or in their place.

        A model decides on a call with its first token. If that token were masked, it would make up an answer instead.
        Granite 3.1, for one, writes `<tool_call>` where its template asks for `<|tool_call|>`.
        """
        form = self._chat_format.form
        key = self._rule(" | ".join(_json_text(key) for key in ("arguments", "parameters")))
        arguments = {function.name: f"{key} {_COLON} {self._arguments(function)}" for function in functions}
        members = []
        for name, own in arguments.items():
            named = f"{_json_text('name')} {_COLON} {_json_text(name)}"
            members += [f"{named} {_COMMA} {own}", f"{own} {_COMMA} {named}"]
        call = self._rule(f'"{{" ({" | ".join(members)}) "}}"')
        rest_of_list = f'{f"({_COMMA} {call})*" if several else ""} {_SPACE} "]"'
        listed = self._rule(f'"[" {_SPACE} {call} {rest_of_list}')
        body = self._rule(f"{_SPACE} ({call} | {listed})")
        marker = self._rule(" | ".join(map(self._text, form.markers)))
        closing = f"{_SPACE} {self._text(CLOSING_TAG)}?"
        further = f'({_SPACE} {marker} {body} {closing} | ";" {body})*' if several else ""

        if not after_text:
            bare = {"{": [call], "[": [listed], None: []}[form.bare]
            openings = [f"{marker} {body}", *bare]
        else:
            text, heads = "/(?s:.+)/", []
            for name, own in arguments.items() if form.bare else ():
                bracket = rf"\[{_BLANK}*" if form.bare == "[" else ""
                head = _regex(rf'\s*{bracket}\{{{_BLANK}*"name": ?{_escaped(_quoted(name))}')
                heads.append(f'{self._rule(head, "[lazy]")} {_COMMA} {own} "}}" {rest_of_list if bracket else ""}')
            # A lazy lexeme ends the free text as soon as that spells a marker.
            spelled = [self._rule(f"/(?s:.*)/ {_quoted(one)}", "[lazy]") for one in form.markers]
            tokens = [
                f"{text}? <[{token}]>" for one in form.markers if (token := self._chat_format.token(one)) is not None
            ]
            openings = [*(f"{start} {body}" for start in (*spelled, *tokens)), *heads]
            self._answers.append(f"{text}?")
        self._answers.append(f"({' | '.join(openings)}) {closing} {further}")

    def lark(self, thinking: bool | None) -> str:
        """`thinking` is what `ChatFormat.thinking_after` says."""
        reasoning = ""
        if thinking is not False:
            close = self._chat_format.token(CLOSE)
            block = self._rule(f"/(?s:.*)/ {self._text(CLOSE)}", "[lazy]" if close is None else "")
            reasoning = f"{block} {_SPACE}" if thinking else f"({self._text(OPEN)} {block} {_SPACE})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(self._answers)})", *self._rules])

    def _arguments(self, function: Function) -> str:
        fitted = self._all_strict or function.strict
        return self._json({"type": "object"} | ((function.parameters or _NO_ARGUMENTS) if fitted else {}))

    def _json(self, schema: dict[str, Any]) -> str:
        """Each schema is a document of its own, so its `$ref`s still lead where they did."""
        return self._rule(f"%json {json.dumps({'x-guidance': JSON_SPACING} | schema, ensure_ascii=False)}")

    def _text(self, text: str) -> str:
        """llguidance matches a tag that is a token only by its id."""
        parts = [(part, self._chat_format.token(part) if TAG.fullmatch(part) else None) for part in TAG.split(text)]
        return " ".join(_quoted(part) if token is None else f"<[{token}]>" for part, token in parts if part)

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_text(text: str) -> str:
    """Matches the JSON string of `text`, with its quotes."""
    return _quoted(_quoted(text))


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _regex(regex: str) -> str:
    """Within Lark's slashes, a slash and a line break need an escape."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"(?s)\\?(.)", lambda match: escapes.get(match[1], match[0]), regex) + "/"
