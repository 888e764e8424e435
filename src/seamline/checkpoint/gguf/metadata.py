"""A GGUF file's metadata, as plain Python values. A vocabulary is read from the file only when it is asked for."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seamline.checkpoint.weight_file import WeightFile

# The types of a value, by their numbers in the file. Those of numbers come with their codes in `struct`.
STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class ArrayAt:
    """Where the items of an array lie in the file."""

    item_type: int
    count: int
    offset_bytes: int
    size_bytes: int


class Metadata(Mapping[str, Any]):
    """A value is a number, a bool, a str or a list of one of those. A long list is decoded anew each time."""

    def __init__(self, values: Mapping[str, Any], file: WeightFile) -> None:
        self._values = values
        self._file = file

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, ArrayAt):
            return value
        data = bytearray(value.size_bytes)
        self._file.read_into(memoryview(data), value.offset_bytes)
        return decode_array(data, value.item_type, value.count)

    def count_items(self, key: str) -> int:
        """Of an array, without decoding it. Any other value is one."""
        value = self._values[key]
        if isinstance(value, ArrayAt):
            return value.count
        return len(value) if isinstance(value, list) else 1

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def decode_array(data: bytearray, item_type: int, count: int) -> list[Any]:
    """The header's parser has checked that `data` holds just these items."""
    if item_type != STRING:
        return list(struct.unpack(f"<{count}{NUMBER_CODES[item_type]}", data))
    strings = []
    end = 0
    for _ in range(count):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end].decode(errors="surrogateescape"))  # so that a damaged token shows
    return strings
