"""The header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader maps the whole file, takes seconds over a vocabulary and trusts every length. So the header
is parsed and checked here.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seamline.checkpoint.files import brief, refuse_web_page
from seamline.checkpoint.gguf.metadata import ARRAY, NUMBER_CODES, STRING, ArrayAt, decode_array
from seamline.errors import CheckpointError

MAGIC = b"GGUF"
VERSIONS = (2, 3)  # they differ only in that version 3 may be big-endian

MAX_HEADER_BYTES = 128 << 20  # A vocabulary of 260,000 tokens takes 15 MiB.
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16  # Experts are stacked, so a trillion parameters make about 2,000.
MAX_ARRAY_ITEMS = 1 << 22  # in all arrays. That vocabulary has 1.3 million, with its merges and scores.
MAX_NAME_BYTES = 1024
MAX_AXES = 4  # The format's own limit.
MAX_AXIS = 2**31 - 1
MAX_ALIGNMENT = 1 << 24

REMEDY = "Delete it and download it again."

_DEFAULT_ALIGNMENT = 32
_SHORT_ARRAY = 4096  # A longer one is a vocabulary, and is decoded only when it is asked for.
_READ_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")

ReadBytes = Callable[[int, int], bytes]
"""So many bytes of a file, from an offset."""


@dataclass(frozen=True)
class TensorInfo:
    type: str  # ggml's name for it, such as Q4_K
    shape: tuple[int, ...]  # with the inputs last, as in PyTorch. The file lists the axes the other way round
    offset_bytes: int  # from the start of the data
    size_bytes: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # the metadata, with an `ArrayAt` for each long array
    tensors: dict[str, TensorInfo]
    size_bytes: int
    data_start: int


def parse_header(name: str, read: ReadBytes, file_bytes: int | None) -> Header:
    """`name` is the file's, for messages. Unless `file_bytes` is None, the tensors must fill just so many."""
    cursor = _Cursor(name, read, file_bytes)
    _check_version(cursor)
    num_tensors = cursor.count("tensors", MAX_TENSORS)
    num_keys = cursor.count("keys", MAX_KEYS)

    values: dict[str, Any] = {}
    for _ in range(num_keys):
        key = cursor.new_name(values)
        values[key] = cursor.value(key)
    tensors: dict[str, TensorInfo] = {}
    for _ in range(num_tensors):
        tensor_name = cursor.new_name(tensors)
        tensors[tensor_name] = _tensor_info(cursor, tensor_name)

    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise cursor.damaged(f"its general.alignment is {brief(alignment)}, and must be a power of two up to 16 MiB")
    header = Header(values, tensors, cursor.position, _padded(cursor.position, alignment))
    _check_tensors_fill(cursor, header, alignment, file_bytes)
    return header


class _Cursor:
    """Reads the header in order. No length is trusted until the file has that many bytes."""

    def __init__(self, name: str, read: ReadBytes, file_bytes: int | None) -> None:
        self.name = name
        self.position = 0
        self._read = read
        self._file_bytes = file_bytes
        self._buffer = bytearray()
        self._array_items = 0

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is damaged: {cause}. {REMEDY}")

    def not_gguf(self) -> CheckpointError:
        refuse_web_page(self.name, self._buffer)
        return CheckpointError(f"{self.name} is not a GGUF file: it does not begin with GGUF. {REMEDY}")

    def take(self, size: int) -> bytes:
        self._skip(size)
        return bytes(self._buffer[self.position - size : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise self.damaged(f"it declares {count:,} {what}, and the limit is {limit:,}")
        return count

    def new_name(self, earlier: dict[str, Any]) -> str:
        name = self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")
        if name in earlier or not name.isprintable():
            raise self.damaged(f"the name {brief(name)} is there twice, or is not text")
        return name

    def value(self, key: str) -> Any:
        value_type = self.number("I")
        if value_type == STRING:
            return self.take(self.number("Q")).decode(errors="replace")
        if value_type == ARRAY:
            return self._array(key)
        return self.number(self._number_code(key, value_type))

    def _array(self, key: str) -> list[Any] | ArrayAt:
        item_type, count = self.number("I"), self.number("Q")
        self._array_items += count
        if self._array_items > MAX_ARRAY_ITEMS:
            raise self.damaged(f"with {key}, its arrays have more items than the limit of {MAX_ARRAY_ITEMS:,}")
        start = self.position
        if item_type == STRING:
            self._skip_strings(count)
        else:
            self._skip(count * struct.calcsize(self._number_code(key, item_type)))
        if count > _SHORT_ARRAY:
            return ArrayAt(item_type, count, start, self.position - start)
        return decode_array(self._buffer[start : self.position], item_type, count)

    def _number_code(self, key: str, value_type: int) -> str:
        if value_type not in NUMBER_CODES:
            raise self.damaged(f"{key} has a value of type {value_type}, which is no number or string")
        return NUMBER_CODES[value_type]

    def _skip_strings(self, count: int) -> None:
        """Every rank passes over half a million of them, so this loop calls as little as it can."""
        buffer, length_at, position = self._buffer, _LENGTH.unpack_from, self.position
        for _ in range(count):
            if position + 8 > len(buffer):
                self._fill(position + 8)
            position += 8 + length_at(buffer, position)[0]
        self._skip(position - self.position)

    def _skip(self, size: int) -> None:
        self.position += size
        if self.position > len(self._buffer):
            self._fill(self.position)

    def _fill(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        have = len(self._buffer)
        limit = MAX_HEADER_BYTES if self._file_bytes is None else min(self._file_bytes, MAX_HEADER_BYTES)
        if end <= limit:
            read_end = min(max(end, have + _READ_BYTES, have * 3 // 2), limit)
            self._buffer += self._read(have, read_end - have)
        if end > len(self._buffer):
            raise CheckpointError(f"{self.name} is cut short: it ends within its header. {REMEDY}")


def _check_version(cursor: _Cursor) -> None:
    if cursor.take(len(MAGIC)) != MAGIC:
        raise cursor.not_gguf()
    version = cursor.take(4)
    if int.from_bytes(version, "big") in VERSIONS:
        raise CheckpointError(
            f"{cursor.name} is big-endian. Use a little-endian file, which gguf-convert-endian can make from it."
        )
    number = int.from_bytes(version, "little")
    if number not in VERSIONS:
        raise CheckpointError(
            f"{cursor.name} is of GGUF version {number}, and Seamline reads 2 and 3. Convert the model again."
        )


def _tensor_info(cursor: _Cursor, name: str) -> TensorInfo:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    num_axes = cursor.number("I")
    if num_axes > MAX_AXES:
        raise cursor.damaged(f"{name} has {num_axes} axes")
    sizes = [cursor.number("Q") for _ in range(num_axes)] or [1]
    type_id, offset_bytes = cursor.number("I"), cursor.number("Q")
    if type_id not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"{name} in {cursor.name} has type {type_id}, which Seamline does not know. "
            "Use a file of the types in docs/gguf.md."
        )
    ggml_type = GGMLQuantizationType(type_id)
    block, block_bytes = GGML_QUANT_SIZES[ggml_type]
    shape = tuple(reversed(sizes))
    if not all(0 < size <= MAX_AXIS for size in shape) or shape[-1] % block:
        raise cursor.damaged(f"{name} cannot be {ggml_type.name} of shape {list(shape)}")
    return TensorInfo(ggml_type.name, shape, offset_bytes, math.prod(shape) // block * block_bytes)


def _check_tensors_fill(cursor: _Cursor, header: Header, alignment: int, file_bytes: int | None) -> None:
    """The last tensor, or a header that has none, need not be padded."""
    end = header.size_bytes
    for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1].offset_bytes):
        start = header.data_start + tensor.offset_bytes
        if start != _padded(end, alignment):
            raise cursor.damaged(f"{name} does not begin where the tensor before it ends")
        end = start + tensor.size_bytes
    if file_bytes is not None and not end <= file_bytes <= _padded(end, alignment):
        fault = "is cut short" if file_bytes < end else "is too long"
        raise CheckpointError(
            f"{cursor.name} {fault}: it has {file_bytes:,} bytes, and its header says {end:,}. {REMEDY}"
        )


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment
