"""Headers and split sets, as the `gguf` package writes them, and damaged."""

import re
import struct

import gguf
import numpy as np
import pytest

from seamline.checkpoint.gguf import header
from seamline.checkpoint.gguf.split_set import read_split_set
from seamline.errors import CheckpointError
from tests.support.gguf_checkpoints import write_gguf

TENSORS = {name: (np.full((3, 5), index, np.float32), "F32") for index, name in enumerate("abcde")}
TOKENS = [f"tôken {index}" for index in range(120_000)]  # more than one read of the header


def refused(path, message):
    return pytest.raises(CheckpointError, match=f"{re.escape(path.name)}.*{re.escape(message)}")


def values_of(stored):
    data = bytearray(stored.size_bytes)
    stored.file.read_into(memoryview(data), stored.offset_bytes)
    return np.frombuffer(data, np.float32).reshape(stored.shape)


def text(value):
    return struct.pack("<Q", len(value)) + value


def handmade(*entries, keys=0, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(entries) + bytes(64)


def tensor(*sizes, type_id=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)


@pytest.mark.parametrize(
    "options", [{}, {"alignment": 256}, {"split_max_tensors": 2}, {"split_max_tensors": 3, "small_first_shard": True}]
)
def test_metadata_and_tensors_come_back_as_they_were_written(tmp_path, options):
    metadata = {"flag": True, "number": 0.5, "text": "é", "short": [1, 2], "scores": [0.25] * 5000}
    metadata["tokens"] = TOKENS[:5000] if options else TOKENS
    files = read_split_set(write_gguf(tmp_path / "m.gguf", "test", {}, TENSORS, metadata, **options))
    assert {key: files.metadata[key] for key in metadata} == metadata
    assert list(files.tensors) == list(TENSORS)
    for name, (values, _) in TENSORS.items():
        assert np.array_equal(values_of(files.tensors[name]), values)


def test_version_2_is_read_and_other_versions_and_byte_orders_are_named(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "test", {}, TENSORS)
    data = path.read_bytes()
    path.write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    assert list(read_split_set(path).tensors) == list(TENSORS)
    path.write_bytes(data[:4] + struct.pack("<I", 1) + data[8:])
    with refused(path, "version 1"):
        read_split_set(path)
    with refused(path, "big-endian"):
        read_split_set(write_gguf(path, "test", {}, TENSORS, endianess=gguf.GGUFEndian.BIG))


def test_a_file_that_is_cut_anywhere_or_too_long_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "test", {}, TENSORS, {"tokens": TOKENS[:3]})
    data = path.read_bytes()
    for size in range(len(data) - 4):  # the last four bytes are padding
        path.write_bytes(data[:size])
        with refused(path, "is cut short"):
            read_split_set(path)
    path.write_bytes(data + b"\0")
    with refused(path, "is too long"):
        read_split_set(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"Entry not found", "is not a GGUF file"),
        (b"\n<!DOCTYPE html>\n<html>", "is an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (handmade(keys=2**63), "keys, and the limit is"),
        (handmade(tensors=header.MAX_TENSORS + 1), "tensors, and the limit is"),
        (handmade(struct.pack("<Q", 2**40), keys=1), "bytes in a name"),
        (handmade(text(b"k"), struct.pack("<IQ", 8, 2**62), keys=1), "over the limit of 128 MiB"),
        (handmade(text(b"k"), struct.pack("<IIQ", 9, 8, 2**40), keys=1), "more items than the limit"),
        (handmade(text(b"k"), struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), keys=1), "over the limit of 128 MiB"),
        (handmade(text(b"k"), struct.pack("<IIQ", 9, 9, 1), keys=1), "no number or string"),
        (handmade(*[text(b"k") + struct.pack("<IB", 0, 1)] * 2, keys=2), "is there twice"),
        (handmade(text(b"general.alignment"), struct.pack("<II", 4, 24), keys=1), "a power of two"),
        (handmade(tensor(1, 1, 1, 1, 1), tensors=1), "w has 5 axes"),
        (handmade(tensor(2**62, 2**62), tensors=1), "cannot be F32 of shape"),
        (handmade(tensor(48, 1, type_id=2), tensors=1), "cannot be Q4_0 of shape [1, 48]"),
        (handmade(tensor(8, type_id=999), tensors=1), "has type 999"),
        (handmade(tensor(8), tensor(8, name=b"v"), tensors=2), "v does not begin where"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused_by_its_cause(tmp_path, data, message):
    path = tmp_path / "m.gguf"
    path.write_bytes(data)
    with refused(path, message):
        read_split_set(path)


def test_the_part_of_a_split_set_that_is_missing_or_out_of_place_is_named(tmp_path):
    write_gguf(tmp_path / "m.gguf", "test", {}, TENSORS, split_max_tensors=2)
    first, second, third = sorted(tmp_path.glob("m-*"))
    with refused(second, f"Give the first, {first.name}"):
        read_split_set(second)
    with refused(tmp_path / "renamed.gguf", "part 1 of 3, and by its name it is part 1 of 1"):
        (tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
        read_split_set(tmp_path / "renamed.gguf")

    third.write_bytes(second.read_bytes())
    with refused(third, "says that it is part 2 of 3"):
        read_split_set(first)
    write_gguf(tmp_path / "other.gguf", "test", {}, TENSORS | {"f": TENSORS["a"]}, split_max_tensors=2)
    (tmp_path / "other-00003-of-00003.gguf").replace(third)
    with refused(third, "belongs to another split set"):
        read_split_set(first)
    third.unlink()
    with refused(third, "is missing"):
        read_split_set(first)
