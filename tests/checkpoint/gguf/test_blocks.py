"""Every block type against the `gguf` package's own decoder, on random bytes."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from seamline.checkpoint.gguf.block_weights import TYPES, as_weights
from seamline.checkpoint.gguf.split_set import read_split_set
from seamline.checkpoint.weight_file import WeightFile
from seamline.errors import CheckpointError
from tests.support.gguf_checkpoints import LISTED_TYPES, WIDENED_TYPES, random_blocks, write_gguf

SHAPE = (2, 7, 768)


def weights_of(tmp_path, tensors):
    return as_weights(read_split_set(write_gguf(tmp_path / "blocks.gguf", "test", {}, tensors)).tensors)


@pytest.mark.parametrize("name", LISTED_TYPES + WIDENED_TYPES)
def test_any_box_has_the_bits_that_the_package_decodes(tmp_path, name):
    data = random_blocks(SHAPE, name, np.random.default_rng(0))
    expected = torch.from_numpy(gguf.dequantize(data, Type[name]))[1]
    matrix = weights_of(tmp_path, {"w.weight": (data, name)})["w.weight"].entry(1)
    for rows, columns in (
        (range(7), range(768)),
        (range(2, 5), range(256, 768)),
        (range(6, 7), range(32)),
        (range(1, 4), range(200, 520)),
        (range(3), range(5, 6)),
    ):
        box = expected[rows.start : rows.stop, columns.start : columns.stop]
        assert torch.equal(matrix.read((rows, columns)).view(torch.int32), box.view(torch.int32))


def test_every_type_that_the_package_decodes_has_a_reader():
    def is_decoded(ggml_type):
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[ggml_type][1], np.uint8), ggml_type)
        except NotImplementedError:
            return False
        return True

    decoded = {ggml_type.name for ggml_type in Type if is_decoded(ggml_type)}
    assert decoded - {"F32", "F16", "BF16"} == set(TYPES) == {*LISTED_TYPES, *WIDENED_TYPES}


@pytest.mark.parametrize("name", TYPES)
def test_a_type_is_within_a_tenth_of_its_size_in_the_file_unless_it_says_that_it_is_widened(name):
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    ratio = TYPES[name].format.bytes(1, 4096) / (4096 // block * block_bytes)
    assert (ratio > 1.1) == TYPES[name].is_widened
    assert ratio <= 1.1 or name not in LISTED_TYPES


def test_nvfp4_takes_each_matrixs_own_scale(tmp_path):
    data = random_blocks(SHAPE, "NVFP4", np.random.default_rng(0))
    scales = np.array([0.25, 3.0], np.float32)  # so that no product is rounded
    tensors = {"w.weight": (data, "NVFP4"), "w.scale": (scales, "F32"), "w.input_scale": (scales, "F32")}
    weights = weights_of(tmp_path, tensors)
    assert list(weights) == ["w.weight"]
    for index, scale in enumerate(scales):
        expected = gguf.dequantize(data[index], Type.NVFP4)[:, 64:200] * scale
        assert np.array_equal(weights["w.weight"].entry(index).read((range(7), range(64, 200))), expected)
    with pytest.raises(CheckpointError, match=r"w\.scale in .* is not one float32 for each matrix"):
        weights_of(tmp_path, tensors | {"w.scale": (scales[:1], "F32")})


def test_only_the_rows_that_are_asked_for_are_read(tmp_path, monkeypatch):
    data = random_blocks(SHAPE, "Q4_K", np.random.default_rng(0))
    matrix = weights_of(tmp_path, {"w.weight": (data, "Q4_K")})["w.weight"].entry(1)
    sizes, read_into = [], WeightFile.read_into
    monkeypatch.setattr(WeightFile, "read_into", lambda *call: (sizes.append(len(call[1])), read_into(*call)))
    matrix.read((range(2, 5), range(768)))
    assert sum(sizes) == 3 * data.shape[-1]
