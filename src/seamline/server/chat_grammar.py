"""A grammar for a whole turn, in llguidance's Lark: reasoning if any, then tool calls or an answer."""

import json
import re
from collections.abc import Sequence

from seamline.engine.requests.sampling_params import JSON_SPACING
from seamline.errors import InputError
from seamline.server.chat_format import ChatFormat, Thinking
from seamline.server.reasoning import THINK_END, THINK_START
from seamline.server.schema_base import Json
from seamline.server.schemas import ChatRequest, Function
from seamline.server.tool_calls import CLOSING_TAG

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_TAG = re.compile(r"(<[^<>]+>)")
# The lexer never goes back. So a call, which may start as a JSON answer does, is cut into the same lexemes as JSON.
_BLANK = r"[ \n]"  # `\s` would also match Unicode's spaces, which JSON does not allow
_COLON = "/: ?/"
_COMMA = f"/,{_BLANK}{{0,2}}/"
_SPACE = f"/{_BLANK}{{1,2}}/?"
_FREE_TEXT = "/(?s:.+)/?"


def turn_grammar(
    chat_format: ChatFormat, body: ChatRequest, functions: Sequence[Function], thinking: Thinking, *, all_strict: bool
) -> str:
    """A function's arguments must fit its parameters if it is `strict`, or if `all_strict`."""
    schema = body.answer_schema
    if schema is not None and body.regex is not None:
        raise InputError("A JSON schema and a regex cannot both hold. Give one of them.")
    builder = _GrammarBuilder(chat_format, all_strict=all_strict, several_calls=body.allows_several_calls)
    if body.forces_call:
        return builder.build([builder.forced_calls(functions)], thinking)

    answers = []
    if schema is not None:
        answers.append(builder.json_value(_parsed_schema(schema)))
    elif body.regex is not None:
        answers.append(builder.rule(_regex(f"(?:{body.regex})")))
    else:
        answers.append(_FREE_TEXT)
    if functions:
        answers.append(builder.optional_calls(functions, after_text=not body.constrains_answer))
    return builder.build(answers, thinking)


class _GrammarBuilder:
    """Each method returns an expression in Lark, and keeps the rules that it refers to."""

    def __init__(self, chat_format: ChatFormat, *, all_strict: bool, several_calls: bool) -> None:
        self._chat_format = chat_format
        self._call_format = chat_format.tool_call_format
        self._all_strict = all_strict
        self._several_calls = several_calls
        self._rules: list[str] = []

    def build(self, answers: Sequence[str], thinking: Thinking) -> str:
        """The whole grammar, which allows any one of the `answers`."""
        start = f"start: {self._reasoning(thinking)} {_any_of(answers)}"
        return "\n".join([start, *self._rules])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """Returns its name. A lazy one ends as soon as it can."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {body}" if lazy else f"{name}: {body}")
        return name

    def json_value(self, schema: Json) -> str:
        """Each schema is a document of its own, so its `$ref`s still lead where they did."""
        document = {"x-guidance": JSON_SPACING} | schema
        return self.rule(f"%json {json.dumps(document, ensure_ascii=False)}")

    def forced_calls(self, functions: Sequence[Function]) -> str:
        """In the format that the model's template shows, since it must be led there."""
        call_format = self._call_format
        calls = []
        for function in functions:
            head = f'{{"name": {_quoted(function.name)}, "{call_format.arguments_key}": '
            calls.append(f'{_quoted(head)} {self._arguments(function)} "}}"')
        call = self.rule(" | ".join(calls))
        # Hermes's `between` starts as its `after` does. The lexer never goes back, so each tag is a lexeme apart.
        further_calls = f"({self._literal(call_format.between)} {call})*" if self._several_calls else ""
        return f"{self._literal(call_format.before)} {call} {further_calls} {self._literal(call_format.after)}"

    def optional_calls(self, functions: Sequence[Function], *, after_text: bool) -> str:
        """In every form that `ToolCallParser` reads. With `after_text`, free text may come first.

        A model decides on a call with its first token. If that token were masked, it would make up an answer instead.
        Granite 3.1, for one, writes `<tool_call>` where its template asks for `<|tool_call|>`.
        """
        arguments_key = self.rule(f"{_json_string('arguments')} | {_json_string('parameters')}")
        arguments = {function.name: f"{arguments_key} {_COLON} {self._arguments(function)}" for function in functions}
        call = self._call_object(arguments)
        further_items = f"({_COMMA} {call})*" if self._several_calls else ""
        rest_of_list = f'{further_items} {_SPACE} "]"'
        call_list = self.rule(f'"[" {_SPACE} {call} {rest_of_list}')
        payload = self.rule(f"{_SPACE} ({call} | {call_list})")
        marker = self.rule(" | ".join(map(self._literal, self._call_format.markers)))

        if after_text:
            openings = [f"{text_and_marker} {payload}" for text_and_marker in self._text_up_to_marker()]
            openings += self._unmarked_calls_beside_text(arguments, rest_of_list)
        else:
            openings = [f"{marker} {payload}"]
            if self._call_format.unmarked_start:
                openings.append(call if self._call_format.unmarked_start == "{" else call_list)

        closing = f"{_SPACE} {self._literal(CLOSING_TAG)}?"
        further_calls = f'({_SPACE} {marker} {payload} {closing} | ";" {payload})*' if self._several_calls else ""
        return f"{_any_of(openings)} {closing} {further_calls}"

    def _call_object(self, arguments: dict[str, str]) -> str:
        """A call of any of the functions, with its two members in either order."""
        members = []
        for name, arguments_member in arguments.items():
            name_member = f"{_json_string('name')} {_COLON} {_json_string(name)}"
            members.append(f"{name_member} {_COMMA} {arguments_member}")
            members.append(f"{arguments_member} {_COMMA} {name_member}")
        return self.rule(f'"{{" {_any_of(members)} "}}"')

    def _text_up_to_marker(self) -> list[str]:
        """Free text that ends as soon as a marker comes, whether spelled out or as its own token."""
        markers = self._call_format.markers
        alternatives = [self.rule(f"/(?s:.*)/ {_quoted(marker)}", lazy=True) for marker in markers]
        for token in map(self._chat_format.token_id, markers):
            if token is not None:
                alternatives.append(f"{_FREE_TEXT} <[{token}]>")
        return alternatives

    def _unmarked_calls_beside_text(self, arguments: dict[str, str], rest_of_list: str) -> list[str]:
        """A call with no marker looks like free text until it has named a function, so that much is one lexeme."""
        if not self._call_format.unmarked_start:
            return []
        is_list = self._call_format.unmarked_start == "["
        bracket = rf"\[{_BLANK}*" if is_list else ""
        ending = rest_of_list if is_list else ""
        calls = []
        for name, arguments_member in arguments.items():
            head_pattern = rf'\s*{bracket}\{{{_BLANK}*"name": ?{_escaped(_quoted(name))}'
            head = self.rule(_regex(head_pattern), lazy=True)
            calls.append(f'{head} {_COMMA} {arguments_member} "}}" {ending}')
        return calls

    def _reasoning(self, thinking: Thinking) -> str:
        if thinking is Thinking.OFF:
            return ""
        end_is_spelled_out = self._chat_format.token_id(THINK_END) is None
        rest_of_block = self.rule(f"/(?s:.*)/ {self._literal(THINK_END)}", lazy=end_is_spelled_out)
        if thinking is Thinking.OPEN:
            return f"{rest_of_block} {_SPACE}"
        return f"({self._literal(THINK_START)} {rest_of_block} {_SPACE})?"

    def _arguments(self, function: Function) -> str:
        schema: Json = {"type": "object"}
        if self._all_strict or function.strict:
            schema |= function.parameters or _NO_ARGUMENTS
        return self.json_value(schema)

    def _literal(self, text: str) -> str:
        """llguidance matches a tag that is a token only by its id."""
        terms = []
        for part in filter(None, _TAG.split(text)):
            token = self._chat_format.token_id(part) if _TAG.fullmatch(part) else None
            terms.append(_quoted(part) if token is None else f"<[{token}]>")
        return " ".join(terms)


def _parsed_schema(schema: str | Json) -> Json:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InputError(f"json_schema is not JSON: {error}. Give a JSON schema.") from None
    if not isinstance(parsed, dict):
        raise InputError("json_schema must be a JSON object. Give a JSON schema.")
    return parsed


def _any_of(alternatives: Sequence[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_string(text: str) -> str:
    """Matches the JSON string of `text`, with its quotes."""
    return _quoted(_quoted(text))


def _escaped(text: str) -> str:
    """As a regular expression that matches only itself."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _regex(regex: str) -> str:
    """Within Lark's slashes, a slash and a line break need an escape."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"(?s)\\?(.)", lambda match: escapes.get(match[1], match[0]), regex)
    return f"/{escaped}/"
