"""Prompts as `seamline generate` takes them: records, which come from its flags or from the lines of a file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import nests_beyond, read_text
from seamline.engine.engine import Engine
from seamline.engine.requests import values
from seamline.engine.requests.intake import OPTIONS, is_batch
from seamline.engine.requests.request import Request
from seamline.errors import InputError
from seamline.flags import one_of

Record = dict[str, Any]

MOST_NESTING = 64  # as in a body sent to the server, since a line may hold a JSON schema

_SOURCES = ("prompt", "text", "input_ids", "messages")  # `text` is /generate's word for `prompt`
_KEYS = (*_SOURCES, "sampling_params", *OPTIONS, "id")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OBJECT = re.compile(r'\{\s*"')
_STRAYS = "\ufeff\x1a"  # the BOM of an appended file, and DOS's end of file


@dataclass(frozen=True)
class Defaults:
    """What the flags say of every record."""

    sampling_params: dict[str, Any]
    chat: bool
    system: str | None


def read_lines(path: Path) -> dict[int, Record | InputError]:
    """Each line that is not blank, by its number, as a record or as the reason why it is none.

    A file is JSON Lines if its name says so, or if it starts with a JSON object. Plain lines lose their outer spaces.
    """
    stripped = (line.strip(_STRAYS).strip() for line in read_text(path).split("\n"))
    lines = {number: line for number, line in enumerate(stripped, 1) if line}
    if not lines:
        raise InputError(f"{path} holds no prompt. Write one on each line.")
    first = next(iter(lines.values()))
    if path.suffix.lower() not in _JSON_SUFFIXES and not _OBJECT.match(first):
        return {number: {"prompt": line} for number, line in lines.items()}
    if first == "{" or first.startswith("["):
        raise InputError(f"{path} is JSON, but not JSON Lines. Write one whole object on each line, as `jq -c` does.")
    return {number: _record(line) for number, line in lines.items()}


def requests_for(record: Record, defaults: Defaults, engine: Engine) -> list[Request]:
    """The record's `n` requests. Its own sampling keys win over the flags."""
    given = [key for key in _SOURCES if record.get(key) is not None]
    if len(given) != 1:
        raise InputError(f"Give exactly one of {one_of(_SOURCES)}.")
    own = record.get("sampling_params")
    if not isinstance(own, dict | None):
        raise values.refusal("sampling_params", own, "an object in braces")
    (key,), prompt, ids = given, None, None
    if key == "input_ids":
        ids = record[key]
    elif key == "messages" or defaults.chat:
        turns = record[key] if key == "messages" else [{"role": "user", "content": values.text(key, record[key])}]
        ids = engine.tokenizer.encode_chat(_messages(turns, defaults.system))
    else:
        prompt = values.text(key, record[key])
    if is_batch(prompt, ids):
        raise values.refusal("input_ids", ids, "one list of token ids")
    options = {name: record.get(name) for name in OPTIONS}
    return engine.intake.requests(prompt, defaults.sampling_params | (own or {}), ids, **options)


def _record(line: str) -> Record | InputError:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return InputError(f"This is not JSON ({error.msg}, column {error.colno}). Write one object on each line.")
    except (RecursionError, ValueError):
        return InputError("This JSON nests too deeply, or holds too long a number.")
    if nests_beyond(value, MOST_NESTING):
        return InputError(f"This JSON nests more than {MOST_NESTING} levels deep.")
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        return values.refusal("A line", value, 'an object such as {"prompt": "Hello"}')
    if unknown := [key for key in value if key not in _KEYS]:
        return values.refusal("A key", unknown[0], f"{one_of(_KEYS)}; sampling keys go in sampling_params")
    return value


def _messages(value: object, system: str | None) -> list[dict[str, Any]]:
    """A conversation's own system message wins over the flag."""
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value)):
        raise values.refusal("messages", value, 'a list such as [{"role": "user", "content": "Hello"}]')
    turns = [turn | {"content": _joined(turn["content"])} if "content" in turn else turn for turn in value]
    return turns if system is None or turns[0]["role"] == "system" else [{"role": "system", "content": system}, *turns]


def _joined(content: object) -> str | None:
    """A template would print a list of parts as Python does."""
    if content is None or isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise values.refusal("A message's content", content, "text, or a list of text parts")
    return "\n".join(values.text("A part's text", part.get("text")) for part in parts)
