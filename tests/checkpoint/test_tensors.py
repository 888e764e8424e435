import json
import random
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from seamline.checkpoint.contents import INDEX, SINGLE
from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.tensors import Tensors, TensorSlice
from seamline.errors import CheckpointError

SHAPES = {"norm": (7,), "matrix": (37, 301), "experts": (5, 9, 131), "scalar": ()}
FILES = {"norm": "a.safetensors", "matrix": "a.safetensors", "experts": "b.safetensors", "scalar": "b.safetensors"}


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def write_index(folder, files):
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def write_raw(folder, header, data):
    text = json.dumps(header).encode()
    (folder / SINGLE).write_bytes(len(text).to_bytes(8, "little") + text + data)


def random_piece(name, rng):
    piece = TensorSlice.whole(name, *SHAPES[name])
    for axis, size in enumerate(piece.shape):
        piece = piece.along(axis, range(*sorted(rng.choices(range(size + 1), k=2))))
    return piece


def box(tensor, piece):
    return tensor[tuple(slice(part.start, part.stop) for part in piece.ranges)]


def refused(*parts):
    return pytest.raises(CheckpointError, match=".*".join(map(re.escape, parts)))


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    for file in set(FILES.values()):
        save_file({name: tensor for name, tensor in weights().items() if FILES[name] == file}, folder / file)
    write_index(folder, FILES)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_any_box_reads_as_that_slice_of_the_stored_tensor(tmp_path, dtype):
    save_file(stored := weights(getattr(torch, dtype)), tmp_path / SINGLE, metadata={"format": "pt"})
    tensors, rng = Tensors.open(tmp_path), random.Random(0)
    for name in list(SHAPES) * 40:
        piece = random_piece(name, rng)
        torch.testing.assert_close(tensors.read(piece), box(stored[name], piece), rtol=0, atol=0)
        assert piece.size == box(stored[name], piece).numel()
        assert tensors.format(name).codes == dtype.replace("64", "32")


def test_a_second_narrowing_counts_in_the_stored_tensor():
    assert TensorSlice.whole("w", 8, 4).along(0, range(2, 8)).along(0, range(3, 5)).ranges == (range(3, 5), range(4))


@pytest.mark.parametrize("name", ["w", "ww", "www", "wwww"])
def test_a_header_without_padding_gives_aligned_values(tmp_path, name):
    values = torch.arange(3.0)
    write_raw(tmp_path, {name: {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}, values.numpy().tobytes())
    read = Tensors.open(tmp_path).read(TensorSlice.whole(name, 3))
    assert torch.equal(read, values)
    assert read.data_ptr() % 4 == 0


def test_a_piece_of_few_columns_holds_only_their_bytes_however_many_reads_it_takes(tmp_path):
    save_file({"w": (stored := torch.arange(1000 * 1024.0).view(1000, 1024))}, tmp_path / SINGLE)
    piece = TensorSlice("w", (1000, 1024), (range(3, 900), range(500, 532)))
    read = Tensors.open(tmp_path).read(piece)
    assert torch.equal(read, box(stored, piece))
    assert read.untyped_storage().nbytes() == read.nbytes


def test_writing_to_a_piece_leaves_the_file_alone(sharded):
    tensors, piece = Tensors.open(sharded), TensorSlice.whole("norm", 7)
    tensors.read(piece).zero_()
    assert torch.equal(tensors.read(piece), weights()["norm"])


def test_a_checkpoint_is_opened_and_verified_without_torch_or_the_hub_client(sharded):
    script = f"""
import pathlib, sys
from seamline.checkpoint import config, tensors
tensors.Tensors.open(pathlib.Path(sys.argv[1])).verify({SHAPES}, lambda name: False)
print(sorted({{"torch", "huggingface_hub"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script, sharded], text=True) == "[]\n"


def test_shards_may_be_links_and_files_outside_the_index_are_skipped(sharded):
    (sharded.parent / "blobs").mkdir()
    (sharded / "b.safetensors").rename(sharded.parent / "blobs" / "5af5")
    (sharded / "b.safetensors").symlink_to("../blobs/5af5")
    (sharded / "consolidated.safetensors").write_bytes(b"never read")
    tensors = Tensors.open(sharded)
    assert tensors.names == SHAPES.keys()
    assert torch.equal(tensors.read(TensorSlice.whole("experts", 5, 9, 131)), weights()["experts"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "is missing"),
        (lambda data: data[:-100], "is cut short"),
        (lambda data: data[:20], "is cut short"),
        (lambda data: b"", "is cut short"),
        (lambda data: data + b"\0", "is too long"),
        (lambda data: b"<!DOCTYPE html>" + data, "is an HTML page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "is only a Git LFS pointer"),
    ],
)
def test_a_missing_or_cut_shard_is_named_before_any_weight_is_read(sharded, damage, cause):
    shard = sharded / "b.safetensors"
    data = shard.read_bytes()
    shard.unlink()
    if damage:
        shard.write_bytes(damage(data))
    with refused(f"b.safetensors {cause}"):
        Tensors.open(sharded)


def test_a_file_cut_after_it_was_opened_is_an_error_and_not_a_crash(sharded):
    tensors = Tensors.open(sharded)
    earlier = tensors.read(TensorSlice.whole("matrix", 37, 301))
    (sharded / "a.safetensors").write_bytes(b"short")
    assert torch.equal(earlier, weights()["matrix"])
    with refused("a.safetensors has changed"):
        tensors.read(TensorSlice.whole("matrix", 37, 301))


@pytest.mark.parametrize(
    "file",
    ["../a.safetensors", "x/../../a.safetensors", "{parent}/a.safetensors", "..\\a.safetensors", "a.bin", "", "\0"],
)
def test_an_index_cannot_point_outside_its_folder(sharded, file):
    save_file(weights(), sharded.parent / "a.safetensors")
    write_index(sharded, FILES | {"norm": file.format(parent=sharded.parent)})
    with refused("norm", "not a safetensors file inside its folder"):
        Tensors.open(sharded)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no weight_map"),
        ([], "no weight_map"),
        ({"norm": [1]}, "puts norm"),
        ({"norm": "b.safetensors"}, "lacks norm"),
    ],
)
def test_a_wrong_index_is_refused(sharded, files, cause):
    write_index(sharded, files)
    with refused(cause):
        Tensors.open(sharded)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3]},
        {"shape": [-1, -2]},
        {"shape": [2.0]},
        {"shape": "2"},
        {"dtype": None},
        {"dtype": "float64"},
        {"data_offsets": [4, 12]},
        {"data_offsets": [16, 8]},
        {"data_offsets": [-8, 0]},
        {"data_offsets": [2**40, 2**40 + 8]},
        {"data_offsets": [8]},
    ],
    ids=str,
)
def test_a_header_cannot_place_a_tensor_outside_its_own_bytes(tmp_path, change):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    write_raw(tmp_path, {"a": first, "b": first | {"data_offsets": [8, 16]} | change}, bytes(16))
    with refused(SINGLE, "is damaged"):
        Tensors.open(tmp_path)


def test_a_damaged_header_is_refused_or_reads_within_the_file(tmp_path):
    save_file(weights(), tmp_path / SINGLE)
    intact, rng, refusals = (tmp_path / SINGLE).read_bytes(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(intact)
        data[rng.randrange(8 + int.from_bytes(intact[:8], "little"))] = rng.choice(b'0123456789-.e,"[] \0\xff')
        (tmp_path / SINGLE).write_bytes(data)
        try:
            tensors = Tensors.open(tmp_path)
            read = {name: tensors.read(TensorSlice.whole(name, *shape)).clone() for name, shape in SHAPES.items()}
        except CheckpointError:
            refusals += 1
        else:
            torch.testing.assert_close(read, weights(), rtol=0, atol=0)
    assert 300 < refusals < 400


def test_rope_buffers_and_skippable_tensors_are_skipped_and_any_other_is_named(tmp_path):
    strays = {"layers.0.rotary_emb.inv_freq": torch.ones(2), "draft.ids": torch.arange(2), "mystery": torch.ones(1)}
    save_file(weights() | strays, tmp_path / SINGLE)
    Tensors.open(tmp_path).verify(SHAPES, lambda name: name in ("draft.ids", "mystery"))
    with refused("has mystery, for which"):
        Tensors.open(tmp_path).verify(SHAPES, lambda name: name.startswith("draft."))


def test_a_draft_head_and_a_vision_tower_can_be_read_or_left(tmp_path):
    save_file({"model.mtp.fc.weight": torch.ones(2), "model.visual.norm.bias": torch.ones(3)}, tmp_path / SINGLE)
    tensors = Tensors.open(tmp_path)
    assert tensors.names == {"mtp.fc.weight", "visual.norm.bias"}
    tensors.verify({}, lambda name: False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_vector_of_integers_is_read_and_no_other_tensor_passes_for_one(tmp_path, dtype):
    values = [0, -3, torch.iinfo(dtype).max]
    stored = {"d2t": torch.tensor(values, dtype=dtype), "none": torch.ones(0, dtype=dtype), "t2d": torch.ones(3).bool()}
    save_file(stored, tmp_path / SINGLE)
    tensors = Tensors.open(tmp_path)
    assert (tensors.integers("d2t"), tensors.integers("none")) == (values, [])
    with refused("t2d", "BOOL", "vector of I32 or I64"):
        tensors.integers("t2d")


@pytest.mark.parametrize(
    ("needed", "message"),
    [
        ({"lm_head.weight": (3, 4)}, ["lacks lm_head.weight"]),
        ({f"w{i}": (1,) for i in range(10)}, ["lacks w0, w1, w2 and 7 more"]),
        ({"matrix": (301, 37)}, ["matrix", "[37, 301]", "[301, 37]"]),
        ({"packed": (2,)}, ["packed", "stored as I8"]),
    ],
)
def test_a_missing_misshapen_or_quantised_tensor_is_named(tmp_path, needed, message):
    save_file(weights() | {"packed": torch.ones(2, dtype=torch.int8)}, tmp_path / SINGLE)
    with refused(*message):
        Tensors.open(tmp_path).verify(needed, lambda name: True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_dummy_weights_are_the_same_however_they_are_cut(dtype):
    whole = {name: DummyTensors(dtype).read(TensorSlice.whole(name, *shape)) for name, shape in SHAPES.items()}
    tensors, rng = DummyTensors(dtype), random.Random(0)
    for name in list(SHAPES) * 40:
        piece = random_piece(name, rng)
        torch.testing.assert_close(tensors.read(piece), box(whole[name], piece), rtol=0, atol=0)
        assert whole[name].dtype == getattr(torch, dtype)


def test_dummy_weights_differ_by_name_and_row_and_keep_the_size_of_activations():
    tensors = DummyTensors("float32")
    up, gate = (tensors.read(TensorSlice.whole(name, 4096, 256)) for name in ("up", "gate"))
    assert len(torch.cat([up, gate]).unique(dim=0)) > len(up) == len(up.unique(dim=0))
    assert (up @ torch.randn(256, 64, generator=torch.Generator().manual_seed(0))).std() == pytest.approx(1, rel=0.1)
    assert (tensors.read(TensorSlice.whole("norm", 3_000_000)) - 1).abs().max() < 0.1
