"""Reading a user's text and JSON files, with limits on their size and nesting."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from seamline.errors import CheckpointError

MAX_BYTES = 128 << 20  # The index of a trillion-parameter MoE takes about 20 MiB.
MAX_NESTING = 32

_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)\b", re.IGNORECASE)
# The second range is how Python holds bytes that are not UTF-8.
_NOT_IN_PATHS = re.compile(r"[\x00-\x1f\ud800-\udfff]")


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file or a pipe to read its bytes. Any failure is a CheckpointError that names it."""
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise CheckpointError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
            yield file
    except IsADirectoryError:
        raise CheckpointError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def refuse_web_page(name: object, start: bytes | bytearray) -> None:
    """`start` is how the file begins. To download such a file again would only give the same page."""
    if _WEB_PAGE.match(start):
        raise CheckpointError(
            f"{name} is an HTML page, which was saved in place of the file. "
            "Use `hf download`, or a link with /resolve/ and not /blob/, and log in if the model is gated."
        )


def read_text(path: Path) -> str:
    """A file of at most `MAX_BYTES` in UTF-8, UTF-16 or UTF-32, without its BOM and with every line end as LF."""
    with opened(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise CheckpointError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise CheckpointError(f"{path} is neither UTF-8 nor UTF-16 (see line {line}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_json(read_text(path), str(path), "Correct the file, or download it again.")


def parse_json(text: str, source: str, remedy: str) -> dict[str, Any]:
    """The JSON object in `text`, nested at most `MAX_NESTING` deep. Infinity and NaN are numbers."""
    if not text.strip():
        raise CheckpointError(f"{source} is not valid JSON: it is empty. {remedy}")
    try:
        values = json.loads(text, object_hook=_untag_float)
        too_deep = nests_beyond(values, MAX_NESTING)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise CheckpointError(
            f"{source} is not valid JSON: {error}. JSON allows no comments, and no comma after a last entry. {remedy}"
        ) from None
    if too_deep:
        raise CheckpointError(f"{source} nests more than {MAX_NESTING} levels deep. {remedy}")
    if not isinstance(values, dict):
        raise CheckpointError(f"{source} must hold a JSON object in braces, not {brief(values)}. {remedy}")
    return values


def is_plain_path(path: str) -> bool:
    """Whether a path can be opened, shown in a message and sent to a rank as text. Any space or letter can."""
    return not _NOT_IN_PATHS.search(path)


def nests_beyond(value: object, levels: int) -> bool:
    """Whether lists and dicts nest deeper than `levels`.

    What a parser can just read may be too deep for the next function that recurses over it.
    """
    containers = [value] if isinstance(value, (dict, list)) else []
    for _ in range(levels):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, (dict, list))]
    return bool(containers)


def brief(value: object) -> str:
    """A value as JSON, cut to fit in a message."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=repr)
    except ValueError:  # Python will not print a very long number
        return "so large"
    return text if len(text) <= 80 else f"{text[:77]}..."


def _untag_float(node: dict[str, Any]) -> Any:
    """transformers keeps its JSON strict by writing infinity as {"__float__": "Infinity"}."""
    if len(node) == 1 and node.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(node["__float__"])
    return node
