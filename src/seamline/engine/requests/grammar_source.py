"""From a caller's grammar to llguidance's source for it, or to an error that names the field at fault."""

import json
import re
from contextlib import suppress
from typing import Any

from seamline.engine.requests.json_schemas import field_name, make_enforceable, subschemas
from seamline.engine.requests.sampling_params import Grammar
from seamline.errors import InputError

# Where any white space is allowed, a small model may write nothing else until its tokens run out.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
MOST_ERROR_CHARACTERS = 280
MOST_SEARCHED_CHARACTERS = 1 << 24  # of the subschemas that are tried in search of a fault

# A string, a regular expression, a comment, or the directive after which a schema stands.
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?://|#).*|/(?:\\.|[^/\\\n])*+/?|(?P<json>%json\s*(?={))')


def checked_source(grammar: Grammar) -> str:
    """It has compiled in a process of its own, so it is safe to compile in this one."""
    from llguidance import LLMatcher

    from seamline.engine.requests.grammar_trial import first_fault

    schemas: list[object] = []
    try:
        if grammar.kind == "json_schema":
            schemas = [json.loads(grammar.text)]
            make_enforceable(schemas[0])
            source = _schema_source(schemas[0])
        elif grammar.kind == "lark":
            text, schemas = _with_enforceable_schemas(grammar.text)
            source = LLMatcher.grammar_from_lark(text)
        else:
            source = LLMatcher.grammar_from_regex(grammar.text)
    except RecursionError:
        raise refusal(grammar, "it nests too deeply") from None
    except ValueError as error:
        raise refusal(grammar, str(error)) from None
    if fault := first_fault([source]):
        located = _field_refusal(schemas) if fault.source is not None else None
        raise located or refusal(grammar, fault.cause)
    return source


def refusal(grammar: Grammar, cause: str) -> InputError:
    return InputError(f"{grammar.kind} cannot be compiled: {brief(cause)}. Correct it, or make it simpler.")


def brief(error: str) -> str:
    """One line of llguidance's message, without its state."""
    line = " ".join(error.partition("<state>")[0].partition("<non-verbose/>")[0].split()).rstrip(".")
    return line if len(line) <= MOST_ERROR_CHARACTERS else f"{line[:MOST_ERROR_CHARACTERS]}..."


def _schema_source(schema: object) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(json.dumps(schema, ensure_ascii=False), defaults=JSON_SPACING)


def _with_enforceable_schemas(lark: str) -> tuple[str, list[object]]:
    """The grammar with each `%json` schema rewritten, and those schemas."""
    parts, schemas, copied, position = [], [], 0, 0
    while token := _LARK_TOKEN.search(lark, position):
        position = token.end()
        if token["json"]:
            schema, end = json.JSONDecoder().raw_decode(lark, position)
            make_enforceable(schema)
            parts += [lark[copied:position], json.dumps(schema, ensure_ascii=False)]
            schemas.append(schema)
            copied = position = end
    return "".join([*parts, lark[copied:]]), schemas


def _field_refusal(schemas: list[object]) -> InputError | None:
    """llguidance does not say where in a schema it failed, so the parts are tried one by one, the innermost first."""
    from seamline.engine.requests.grammar_trial import first_fault

    fields, sources, characters = [], [], 0
    for root in schemas:
        for path, _ in subschemas(root):
            if characters > MOST_SEARCHED_CHARACTERS:
                break
            with suppress(ValueError):
                sources.append(_schema_source(_part_of(root, path)))
                fields.append(field_name(path))
                characters += len(sources[-1])
    fault = first_fault(sources) if sources else None
    if fault is None or fault.source is None:
        return None
    where = f" at {brief(fields[fault.source])[:60]!r}" if fields[fault.source] else ""
    return InputError(f"The JSON schema cannot be enforced{where}: {brief(fault.cause)}. Simplify it there.")


def _part_of(root: Any, path: tuple[str | int, ...]) -> object:
    """A subschema with the definitions that it may refer to. It may be one that nothing fits, which is no fault."""
    if not path:
        return root
    part = root
    for step in path:
        part = part[step]
    kept = {keyword: root[keyword] for keyword in ("$defs", "definitions", "x-guidance") if keyword in root}
    return kept | {"anyOf": [part, {"type": "null"}]}
