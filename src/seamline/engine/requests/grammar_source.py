"""From a caller's grammar to llguidance's source for it, or to an error that names the field at fault."""

import json
import re
from typing import Any

from seamline.engine.requests.json_schemas import SchemaPath, field_name, make_enforceable, subschemas
from seamline.engine.requests.sampling_params import JSON_SPACING, Grammar
from seamline.errors import InputError

MAX_ERROR_CHARACTERS = 280
MAX_SEARCHED_CHARACTERS = 1 << 24  # of the subschemas that are tried in search of a fault

# A string, a regular expression, a comment, or the directive after which a schema stands.
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?://|#).*|/(?:\\.|[^/\\\n])*+/?|(?P<json>%json\s*(?={))')


def checked_source(grammar: Grammar) -> str:
    """It has compiled in a process of its own, so it is safe to compile in this one."""
    from seamline.engine.requests.grammar_precheck import first_fault

    try:
        source, schemas = _translate(grammar)
    except RecursionError:
        raise compile_error(grammar, "it nests too deeply") from None
    except ValueError as error:
        raise compile_error(grammar, str(error)) from None

    fault = first_fault([source])
    if fault is None:
        return source
    was_killed = fault.source_index is None
    field_error = None if was_killed else _locate_fault(schemas)
    raise field_error or compile_error(grammar, fault.cause)


def compile_error(grammar: Grammar, cause: str) -> InputError:
    return InputError(f"{grammar.kind} cannot be compiled: {one_line(cause)}. Correct it, or make it simpler.")


def one_line(error: str) -> str:
    """llguidance's message in one short line, without its state."""
    message = error.partition("<state>")[0].partition("<non-verbose/>")[0]
    line = " ".join(message.split()).rstrip(".")
    return line if len(line) <= MAX_ERROR_CHARACTERS else f"{line[:MAX_ERROR_CHARACTERS]}..."


def _translate(grammar: Grammar) -> tuple[str, list[object]]:
    """llguidance's source, and the JSON schemas within it."""
    from llguidance import LLMatcher

    if grammar.kind == "json_schema":
        schema = json.loads(grammar.text)
        make_enforceable(schema)
        return _schema_source(schema), [schema]
    if grammar.kind == "lark":
        lark, schemas = _rewrite_schemas_in(grammar.text)
        return LLMatcher.grammar_from_lark(lark), schemas
    return LLMatcher.grammar_from_regex(grammar.text), []


def _schema_source(schema: object) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(json.dumps(schema, ensure_ascii=False), defaults=JSON_SPACING)


def _rewrite_schemas_in(lark: str) -> tuple[str, list[object]]:
    """The grammar with each `%json` schema made enforceable, and those schemas."""
    parts = []
    schemas = []
    copied_up_to = 0
    position = 0
    while token := _LARK_TOKEN.search(lark, position):
        position = token.end()
        if token["json"]:
            schema, schema_end = json.JSONDecoder().raw_decode(lark, position)
            make_enforceable(schema)
            schemas.append(schema)
            parts += [lark[copied_up_to:position], json.dumps(schema, ensure_ascii=False)]
            copied_up_to = position = schema_end
    parts.append(lark[copied_up_to:])
    return "".join(parts), schemas


def _locate_fault(schemas: list[object]) -> InputError | None:
    """llguidance does not say where in a schema it failed, so the parts are tried one by one, the innermost first."""
    from seamline.engine.requests.grammar_precheck import first_fault

    fields = []
    sources = []
    characters = 0
    for root in schemas:
        for path, _ in subschemas(root):
            if characters > MAX_SEARCHED_CHARACTERS:
                break
            try:
                source = _schema_source(_standalone_subschema(root, path))
            except ValueError:
                continue
            fields.append(field_name(path))
            sources.append(source)
            characters += len(source)

    fault = first_fault(sources) if sources else None
    if fault is None or fault.source_index is None:
        return None
    field = fields[fault.source_index]
    where = f" at {one_line(field)[:60]!r}" if field else ""
    return InputError(f"The JSON schema cannot be enforced{where}: {one_line(fault.cause)}. Simplify it there.")


def _standalone_subschema(root: Any, path: SchemaPath) -> object:
    """A subschema with the definitions that it may refer to. It may be one that nothing fits, which is no fault."""
    if not path:
        return root
    subschema = root
    for key in path:
        subschema = subschema[key]
    shared = {keyword: root[keyword] for keyword in ("$defs", "definitions", "x-guidance") if keyword in root}
    return shared | {"anyOf": [subschema, {"type": "null"}]}
