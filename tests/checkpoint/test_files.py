import contextlib
import json
import math
import random

import pytest

from seamline.checkpoint import files
from seamline.checkpoint.files import read_json, read_text
from seamline.errors import CheckpointError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "réglages du modèle.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_in_every_encoding_and_with_every_line_end(path, encoding, line_end):
    text = '\n{"name": "café 🙂"}\n\n'
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_text(path) == text
    assert read_json(path) == {"name": "café 🙂"}


def test_infinity_and_nan_read_as_python_and_transformers_write_them(path):
    path.write_text('{"a": [Infinity, {"__float__": "-Infinity"}], "b": NaN, "c": {"__float__": "NaN"}}')
    values = read_json(path)
    assert values["a"] == [math.inf, -math.inf]
    assert math.isnan(values["b"])
    assert math.isnan(values["c"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,\n"b" 2}', "line 3"),
        (b"[1, 2]", "must hold a JSON object"),
        (b'{"name": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "more than 32 levels"),
        (b"[" * 200_000, "more than 32 levels"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=cause) as caught:
        read_json(path)
    assert path.name in str(caught.value)


def test_files_at_the_limits_are_read_and_one_byte_more_is_not(path, monkeypatch):
    path.write_text(text := '{"a": ' + "[" * 31 + "]" * 31 + "}")
    monkeypatch.setattr(files, "MAX_BYTES", len(text))
    assert read_json(path) == json.loads(text)
    path.write_text(text + " ")
    with pytest.raises(CheckpointError, match="over the limit"):
        read_json(path)


def test_a_missing_file_and_a_folder_are_told_apart(path):
    with pytest.raises(CheckpointError, match="No such file"):
        read_text(path)
    with pytest.raises(CheckpointError, match="is a folder"):
        read_text(path.parent)


def test_damaged_json_is_read_or_refused_but_never_crashes(path):
    rng, outcomes = random.Random(0), 0
    for _ in range(500):
        data = bytearray('{"a": [1, {"__float__": "NaN"}], "é": {"b": null}}'.encode(rng.choice(["utf-8", "utf-16"])))
        data[rng.randrange(len(data))] = rng.choice(b'\0\xff[]{}",1 ')
        path.write_bytes(data)
        with contextlib.suppress(CheckpointError):
            outcomes += isinstance(read_json(path), dict)
    assert 0 < outcomes < 500
