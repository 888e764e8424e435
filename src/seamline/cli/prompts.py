"""Prompts as `seamline generate` takes them: records, which come from its flags or from the lines of a file."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from seamline import values
from seamline.checkpoint.files import nests_beyond, opened
from seamline.engine.engine import Engine
from seamline.engine.requests.detokenizer import TextRules
from seamline.engine.requests.parser import OPTIONS, is_batch
from seamline.engine.requests.request import Request
from seamline.errors import InputError
from seamline.values import one_of

Record = dict[str, Any]

MOST_NESTING = 64  # as in a body sent to the server, since a line may hold a JSON schema
MOST_LINE_CHARACTERS = 1 << 27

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


def read_lines(path: Path) -> Iterator[tuple[int, Record | InputError]]:
    """Each line that is not blank, with its number, as a record or as the reason why it is none.

    A file is JSON Lines if its name says so, or if it starts with a JSON object. Plain lines lose their outer spaces.
    Lines are read as they are asked for, so the file may have any size.
    """
    lines = _stripped_lines(path)
    if (start := next(lines, None)) is None:
        raise InputError(f"{path} holds no prompt. Write one on each line.")
    first = start[1]
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _OBJECT.match(first)
    if is_json and (first == "{" or first.startswith("[")):
        raise InputError(f"{path} is JSON, but not JSON Lines. Write one whole object on each line, as `jq -c` does.")
    return ((number, _record(line) if is_json else {"prompt": line}) for number, line in chain([start], lines))


def count_lines(path: Path) -> int | None:
    """Reads a file through, which refuses a wrong encoding before any work is done. A pipe can be read only once."""
    return sum(1 for _ in _stripped_lines(path)) if path.is_file() else None


def requests_for(record: Record, defaults: Defaults, engine: Engine) -> list[Request]:
    """The record's `n` requests. Its own sampling keys win over the flags."""
    given = [key for key in _SOURCES if record.get(key) is not None]
    if len(given) != 1:
        raise InputError(f"Give exactly one of {one_of(_SOURCES)}.")
    own = record.get("sampling_params")
    if not isinstance(own, dict | None):
        raise values.invalid("sampling_params", own, "an object in braces")
    sampling = defaults.sampling_params | (own or {})
    options = {name: record.get(name) for name in OPTIONS}
    (key,), prompt, ids, rules = given, None, None, TextRules()
    if key == "input_ids":
        ids = record[key]
    elif key == "messages" or defaults.chat:
        turns = (
            record[key] if key == "messages" else [{"role": "user", "content": values.unicode_text(key, record[key])}]
        )
        prompt = _rendered(turns, defaults.system, engine)
        options["add_special_tokens"] = options["add_special_tokens"] or False  # the template writes its own
        may_demand_space = any(sampling.get(grammar) is not None for grammar in ("regex", "lark"))
        rules = TextRules(starts_text=not may_demand_space)
    else:
        prompt = values.unicode_text(key, record[key])
    if is_batch(prompt, ids):
        raise values.invalid("input_ids", ids, "one list of token ids")
    return engine.parser.requests(prompt, sampling, ids, rules, **options)


def _stripped_lines(path: Path) -> Iterator[tuple[int, str]]:
    with opened(path) as file:
        buffered = cast(io.BufferedReader, file)
        text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors="surrogateescape")
        for number in count(1):
            try:
                line = text.readline(MOST_LINE_CHARACTERS + 1)
                line.encode()  # fails for the bytes that were escaped, so an error has the right line
            except UnicodeError:
                raise InputError(f"{path} is neither UTF-8 nor UTF-16 (see line {number}). Save it as UTF-8.") from None
            if len(line) > MOST_LINE_CHARACTERS:
                raise InputError(
                    f"Line {number} of {path} is over the limit of {MOST_LINE_CHARACTERS:,} characters. "
                    "Check that it is the right file."
                )
            if not line:
                return
            if stripped := line.removesuffix("\n").strip(_STRAYS).strip():
                yield number, stripped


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
        return values.invalid("A line", value, 'an object such as {"prompt": "Hello"}')
    if unknown := [key for key in value if key not in _KEYS]:
        return values.invalid("A key", unknown[0], f"{one_of(_KEYS)}; sampling keys go in sampling_params")
    return value


def _rendered(given: object, system: str | None, engine: Engine) -> str:
    """Messages are checked and rendered as the server's are. Their own system message wins over the flag."""
    # Only a chat needs these, and pydantic is slow to import.
    from seamline.server.chat_format import ChatFormat
    from seamline.server.messages import checked_messages
    from seamline.server.options import Options

    messages = checked_messages(given)
    if any(message.images for message in messages):
        raise InputError("A message's content cannot hold an image here. Give a prompt with image_data.")
    turns = list(map(ChatFormat(engine.tokenizer, Options()).for_template, messages))
    if system is not None and messages[0].role not in ("system", "developer"):
        turns.insert(0, {"role": "system", "content": system})
    return engine.tokenizer.render_chat(turns, None, {})
