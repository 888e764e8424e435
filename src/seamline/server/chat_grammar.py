"""A grammar for a whole turn, in llguidance's Lark: reasoning if any, then tool calls or a structured answer."""

import json
import re
from collections.abc import Sequence
from typing import Any

from seamline.engine.requests.grammar import JSON_SPACING
from seamline.errors import InputError
from seamline.server.dialect import Dialect
from seamline.server.reasoning import CLOSE, OPEN
from seamline.server.schemas import Function, Json

_TAG = re.compile(r"(<[^<>]+>)")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class TurnGrammar:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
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
        """Within Lark's slashes, a slash and a line break need an escape."""
        escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
        escaped = re.sub(r"(?s)\\?(.)", lambda match: escapes.get(match[1], match[0]), regex)
        self._answers.append(self._rule(f"/(?:{escaped})/"))

    def allow_calls(self, functions: Sequence[Function], *, several: bool) -> None:
        """In the model's own form, so that it writes what it was trained to, and one reader serves all calls."""
        form, calls = self._dialect.form, []
        for function in functions:
            head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{form.arguments_key}": '
            arguments = self._json({"type": "object"} | (function.parameters or _NO_ARGUMENTS))
            calls.append(f'{_quoted(head)} {arguments} "}}"')
        call = self._rule(" | ".join(calls))
        # Hermes's `between` starts as its `after` does. The lexer never goes back, so each tag is a lexeme apart.
        more = f"({self._text(form.between)} {call})*" if several else ""
        self._answers.append(f"{self._text(form.before)} {call} {more} {self._text(form.after)}")

    def lark(self, thinking: bool | None) -> str:
        """`thinking` is what `Dialect.thinking_after` says."""
        reasoning = ""
        if thinking is not False:
            close = self._dialect.token(CLOSE)
            block = self._rule(f"/(?s:.*)/ {self._text(CLOSE)}", "[lazy]" if close is None else "")
            reasoning = rf"{block} /\s{{0,2}}/" if thinking else rf"({self._text(OPEN)} {block} /\s{{0,2}}/)?"
        return "\n".join([f"start: {reasoning} ({' | '.join(self._answers)})", *self._rules])

    def _json(self, schema: dict[str, Any]) -> str:
        """Each schema is a document of its own, so its `$ref`s still lead where they did."""
        return self._rule(f"%json {json.dumps({'x-guidance': JSON_SPACING} | schema, ensure_ascii=False)}")

    def _text(self, text: str) -> str:
        """llguidance matches a tag that is a token only by its id."""
        parts = [(part, self._dialect.token(part) if _TAG.fullmatch(part) else None) for part in _TAG.split(text)]
        return " ".join(_quoted(part) if token is None else f"<[{token}]>" for part, token in parts if part)

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
