"""Reading one quantised matrix: any box of it, the same as transformers, and errors that name its tensors."""

import random

import pytest
import torch

from seamline.checkpoint.tensors import Tensors, TensorSlice
from seamline.checkpoint.weight_file import WeightFile
from seamline.errors import CheckpointError
from tests.support.encoders import Compressed, Gptq
from tests.support.quantized_checkpoints import INTEGER_SCHEMES, SCHEMES, Scheme, compressed, gptq, named, write

NAME, SHAPE = "a.experts.0.up_proj.weight", (96, 160)
WHOLE = TensorSlice.whole(NAME, *SHAPE)
RARER = {
    f"w{bits}a16": Scheme(compressed(type="int", num_bits=bits, group_size=32, symmetric=False), Compressed(bits, 32))
    for bits in (2, 3, 5, 6, 8)
} | {
    "unpacked zero points": Scheme(
        compressed(type="int", num_bits=4, group_size=32, symmetric=False), Compressed(4, 32, packs=("codes",))
    ),
    "w4a8 in bytes": Scheme(compressed(type="int", num_bits=4, group_size=32), Compressed(4, 32, True, packs=())),
    "an index that the config does not mention": Scheme(SCHEMES["w4a16"].config, Compressed(4, 32, True, True)),
    "3 bits, wrapped": Scheme(gptq(3, 32, meta={"quantizer": ["gptqmodel:7.7.0"]}), Gptq(3, 32)),
    "4 bits, borrowed": Scheme(gptq(4, 32, meta={"quantizer": "gptqmodel:1.0.0"}), Gptq(4, 32, less_one="word")),
    "act-order with one group": Scheme(gptq(8, -1, desc_act=True), Gptq(8, None)),
    "act-order with static groups": Scheme(gptq(4, 32, desc_act=True, static_groups=True), Gptq(4, 32)),
}


def written(folder, scheme, name=NAME, shape=SHAPE, changes=lambda tensors: {}):
    """The checkpoint's tensors, what it stores by suffix, and the dequantised weights."""
    generator = torch.Generator().manual_seed(0)
    stored, weights = scheme.encoder_of(name)(torch.randn(shape, generator=generator), generator)
    write(folder, named(name, stored | changes(stored)), {"quantization_config": scheme.config})
    return Tensors.open(folder), stored, weights


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES | RARER)
def test_any_box_has_the_weights_that_were_written(scheme, tmp_path):
    tensors, _, weights = written(tmp_path, (INTEGER_SCHEMES | RARER)[scheme])
    tensors.verify({NAME: SHAPE}, lambda name: False)
    assert torch.equal(tensors.read(WHOLE), weights)
    rng = random.Random(0)
    for _ in range(12):
        starts = [rng.randrange(size) for size in SHAPE]
        box = [
            range(start, rng.choice([start + 1, rng.randint(start + 1, size)]))
            for start, size in zip(starts, SHAPE, strict=True)
        ]
        assert torch.equal(tensors.read(TensorSlice(NAME, SHAPE, tuple(box))), weights[box[0]][:, box[1]])


@pytest.mark.parametrize(("scheme", "axis"), [("awq", 1), ("gptq", 1), ("w4a16", 0), ("modelopt nvfp4", 0)])
def test_a_shard_of_the_stored_rows_reads_only_its_share(scheme, axis, tmp_path, monkeypatch):
    tensors, stored, _ = written(tmp_path, SCHEMES[scheme], shape=(256, 256))
    sizes, read_into = [], WeightFile.read_into
    monkeypatch.setattr(WeightFile, "read_into", lambda *call: (sizes.append(call[1].nbytes), read_into(*call)))
    tensors.read(TensorSlice.whole(NAME, 256, 256).along(axis, range(64, 128)))
    assert sum(sizes) == pytest.approx(sum(each.nbytes for each in stored.values()) / 4, rel=0.01)


def test_gptqmodels_embedding_is_packed_along_the_tokens(tmp_path):
    tensors, _, weights = written(tmp_path, SCHEMES["gptq"], name := "model.embed_tokens.weight")
    assert torch.equal(tensors.read(TensorSlice.whole(name, *SHAPE[::-1])), weights.T)


def test_transformers_reads_the_same_weights_from_a_stack_of_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, stored, _ = written(tmp_path, SCHEMES["mxfp4 blocks"], "a.experts.up_proj", (3, *SHAPE))
    theirs = convert_moe_packed_tensors(stored["_blocks"], stored["_scales"], dtype=torch.float32)
    assert torch.equal(tensors.read(TensorSlice.whole("a.experts.2.up_proj.weight", *SHAPE)), theirs[2].T)


def test_transformers_reads_the_same_weights_from_fp4_experts(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    _, stored, _ = written(tmp_path, SCHEMES["fp4 experts"])
    stored[".scale"] = stored[".scale"].view(torch.float8_e8m0fnu)
    write(
        tmp_path, named(NAME, stored), {"expert_dtype": "fp4", "quantization_config": SCHEMES["blocks of 128"].config}
    )
    theirs = Fp8Dequantize(None).convert({"weight": stored[""], "weight_scale_inv": stored[".scale"]})["weight"]
    assert torch.equal(Tensors.open(tmp_path).read(WHOLE), theirs.float())


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "message"),
    [
        ("awq", ".qzeros", lambda _: None, "qweight .* no qzeros beside it"),
        ("awq", ".qweight", lambda codes: codes.short(), "qweight .* stored as I16, and must be I32"),
        ("awq", ".qweight", lambda codes: codes[0], r"qweight .* has shape \[12\]"),
        ("awq", ".scales", lambda scales: scales.T, r"scales .* \[96, 5\].* group of 32 .* \[5, 96\].*qweight"),
        ("gptq", ".qzeros", lambda zeros: zeros[:, :6], r"qzeros .* \[5, 6\].* \[5, 12\]"),
        ("gptq", ".g_idx", lambda index: index[1:], r"g_idx .* \[159\].* each input"),
        ("gptq", ".g_idx", lambda index: index.float(), "g_idx .* stored as float32"),
        ("gptq", ".g_idx", lambda index: index.flip(0), "g_idx .* reorders the inputs.* desc_act"),
        ("gptq act-order", ".g_idx", lambda index: index + 1, "g_idx .* names group 10.* 0 to 9"),
        ("gptq act-order", ".g_idx", lambda index: index - 1, "g_idx .* names group -1"),
        ("gptq act-order", ".g_idx", lambda _: None, "no g_idx beside it"),
        ("w4a16 act-order", "_zero_point", lambda _: None, "no weight_zero_point beside it"),
        ("w4a16", "_scale", lambda scales: scales[:, :4], r"weight_scale .* \[96, 4\]"),
        ("compressed nvfp4", "_global_scale", lambda _: torch.ones(2), r"weight_global_scale .* whole matrix"),
        ("modelopt nvfp4", "_scale", lambda scales: scales.float(), "weight_scale .* must be F8_E4M3"),
        ("modelopt nvfp4", ".pre_quant_scale", lambda _: torch.ones(160), "pre_quant_scale, for which"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(scheme, suffix, change, message, tmp_path):
    def verify_and_read():
        tensors.verify({NAME: SHAPE}, lambda name: False)
        tensors.read(WHOLE)

    tensors, _, _ = written(tmp_path, SCHEMES[scheme], changes=lambda stored: {suffix: change(stored.get(suffix))})
    with pytest.raises(CheckpointError, match=message):
        verify_and_read()
