"""The header of a safetensors file: where each tensor lies in it.

The safetensors library does not tell a tensor's offset, and maps a whole file for as long as it is open. So the header,
which is a length and a JSON object, is read and checked here.
"""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import brief, opened, parse_json, refuse_web_page
from seamline.checkpoint.stamps import Stamp
from seamline.checkpoint.weight_file import WeightFile
from seamline.errors import CheckpointError
from seamline.values import Integer

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_NAME_CHARACTERS = 1024  # Patterns that run over a name take the square of its length.
MAX_AXES = 8

FP8 = "F8_E4M3"
E8M0_DTYPES = ("F8_E8M0", "U8")  # scales that are powers of two
BYTE_DTYPES = (FP8, *E8M0_DTYPES, "I8")
FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
INTEGER_BYTES = {"I32": 4, "I64": 8}

_FLOAT_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_ITEM_BYTES = FLOAT_BYTES | INTEGER_BYTES | dict.fromkeys(BYTE_DTYPES, 1)
_LENGTH_BYTES = 8  # the file begins with the length of its header
_PAGE_START_BYTES = 1024  # enough to tell a web page
_COUNT = Integer(0, 2**63 - 1)
_REMEDY = "Delete it and download it again."


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a file. Its `dtype` is a key of `FLOAT_BYTES`, or else the file's own name for another type."""

    file: WeightFile
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int
    size_bytes: int

    @property
    def path(self) -> Path:
        return self.file.path

    def entry(self, index: int) -> "StoredTensor":
        """The tensor at one index of the first axis."""
        size_bytes = self.size_bytes // self.shape[0]
        offset_bytes = self.offset_bytes + index * size_bytes
        return replace(self, shape=self.shape[1:], offset_bytes=offset_bytes, size_bytes=size_bytes)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a file, checked to fill it exactly, with no gap and no overlap."""
    if not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises for a name that is too long
        raise CheckpointError(f"The weight file {path} is missing. Download it again.")
    with opened(path) as file:
        stamp = Stamp.of(os.fstat(file.fileno()))
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + header_bytes
        if header_bytes > MAX_HEADER_BYTES or data_start > stamp.size_bytes:
            refuse_web_page(path, os.pread(file.fileno(), _PAGE_START_BYTES, 0))
            raise CheckpointError(f"{path} is cut short, or is not a safetensors file. {_REMEDY}")
        text = file.read(header_bytes).decode(errors="replace")

    entries = parse_json(text, f"The header of {path}", _REMEDY)
    entries.pop("__metadata__", None)
    weight_file = WeightFile(path, stamp)
    tensors = {}
    for name, entry in entries.items():
        if len(name) > MAX_NAME_CHARACTERS:
            raise CheckpointError(f"{path} is damaged: {brief(name)} is too long for a tensor's name. {_REMEDY}")
        tensor = _parse_entry(entry, weight_file, data_start)
        if tensor is None:
            raise CheckpointError(f"{path} is damaged: its header describes {name} as {brief(entry)}. {_REMEDY}")
        tensors[name] = tensor
    _check_tensors_fill(path, tensors, data_start, stamp.size_bytes)
    return tensors


def _parse_entry(entry: Any, file: WeightFile, data_start: int) -> StoredTensor | None:
    """None if the entry is malformed, or its shape and its bytes disagree."""
    match entry:
        case {"dtype": str(file_dtype), "shape": [*shape], "data_offsets": [begin, end]}:
            pass
        case _:
            return None
    if len(shape) > MAX_AXES or not all(map(_COUNT.accepts, (*shape, begin, end))) or begin > end:
        return None
    if file_dtype in FLOAT_BYTES:  # no name of the format's, and it would pass for one of ours
        return None
    dtype = _FLOAT_NAMES.get(file_dtype, file_dtype)
    size_bytes = end - begin
    if dtype in _ITEM_BYTES and size_bytes != math.prod(shape) * _ITEM_BYTES[dtype]:
        return None
    return StoredTensor(file, dtype, tuple(shape), data_start + begin, size_bytes)


def _check_tensors_fill(path: Path, tensors: dict[str, StoredTensor], data_start: int, file_bytes: int) -> None:
    in_file_order = sorted(tensors, key=lambda name: (tensors[name].offset_bytes, tensors[name].size_bytes))
    end = data_start
    for name in in_file_order:
        if tensors[name].offset_bytes != end:
            raise CheckpointError(
                f"{path} is damaged: {name} does not begin where the tensor before it ends. {_REMEDY}"
            )
        end += tensors[name].size_bytes
    if end != file_bytes:
        fault = "is cut short" if file_bytes < end else "is too long"
        raise CheckpointError(f"{path} {fault}: it has {file_bytes:,} bytes, and its header says {end:,}. {_REMEDY}")
