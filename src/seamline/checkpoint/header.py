"""The header of a safetensors file: where each tensor lies in it.

The safetensors library does not tell a tensor's offset, and maps a whole file for as long as it is open. So the header,
which is a length and a JSON object, is read and checked here.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import brief, opened, parse_json
from seamline.checkpoint.stamps import Stamp
from seamline.checkpoint.weight_file import WeightFile
from seamline.errors import CheckpointError

MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
MOST_NAME_CHARACTERS = 1024  # Patterns that run over a name take the square of its length.

_FLOATS = {"F32": ("float32", 4), "BF16": ("bfloat16", 2), "F16": ("float16", 2), "F64": ("float64", 8)}
FLOAT_BYTES = dict(_FLOATS.values())
INTEGER_BYTES = {"I32": 4, "I64": 8}
FP8, EXPONENTS = "F8_E4M3", ("F8_E8M0", "U8")  # codes, and scales that are powers of two
_OTHER_BYTES = INTEGER_BYTES | dict.fromkeys((FP8, *EXPONENTS), 1)
_AGAIN = "Delete it and download it again."


@dataclass(frozen=True)
class Stored:
    """One tensor in a file. Its `dtype` is a key of `FLOAT_BYTES`, or else the file's own name for another type."""

    file: WeightFile
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int
    size_bytes: int

    @property
    def path(self) -> Path:
        return self.file.path


def read_header(path: Path) -> dict[str, Stored]:
    """The tensors of a file, checked to fill it exactly, with no gap and no overlap."""
    if not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises for a name that is too long
        raise CheckpointError(f"The weight file {path} is missing. Download it again.")
    with opened(path) as file:
        stamp = Stamp.of(os.fstat(file.fileno()))
        file_bytes, start = stamp.size_bytes, 8 + int.from_bytes(file.read(8), "little")
        if start > min(file_bytes, 8 + MOST_HEADER_BYTES):
            raise CheckpointError(f"{path} is cut short, or is not a safetensors file. {_AGAIN}")
        text = file.read(start - 8).decode(errors="replace")

    entries = parse_json(text, f"The header of {path}", _AGAIN)
    entries.pop("__metadata__", None)
    weight_file = WeightFile(path, stamp)
    tensors = {name: _stored(weight_file, start, name, entry) for name, entry in entries.items()}
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset_bytes, item[1].size_bytes)):
        if tensor.offset_bytes != end:
            raise CheckpointError(f"{path} is damaged: {name} does not begin where the tensor before it ends. {_AGAIN}")
        end += tensor.size_bytes
    if end != file_bytes:
        fault = "is cut short" if file_bytes < end else "is too long"
        raise CheckpointError(f"{path} {fault}: it has {file_bytes:,} bytes, and its header says {end:,}. {_AGAIN}")
    return tensors


def _stored(file: WeightFile, start: int, name: str, entry: Any) -> Stored:
    path = file.path
    if len(name) > MOST_NAME_CHARACTERS:
        raise CheckpointError(f"{path} is damaged: {brief(name)} is too long for a tensor's name. {_AGAIN}")
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= 8 and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)) and begin <= end
        ):
            dtype, item_bytes = _FLOATS.get(code, (code, _OTHER_BYTES.get(code)))
            if (end - begin == math.prod(shape) * item_bytes) if item_bytes else (code not in FLOAT_BYTES):
                return Stored(file, dtype, tuple(shape), start + begin, end - begin)
    raise CheckpointError(f"{path} is damaged: its header describes {name} as {brief(entry)}. {_AGAIN}")
