"""A value that exact mode cannot hold fails its own request, and no other."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

import seamline
from tests.support.oracle import GREEDY

POISON, HEALTHY = 77, [[20, 21, 22], [30, 31]]
LAYOUTS = [{}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall"}, {"tp_size": 3}]


def poisoned(source, folder, fault):
    """A checkpoint in which one token alone has a certain column set, and so meets the fault."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table[:, 0] = 0
    table[POISON, 0] = float("nan") if fault == "nan" else 1.0
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e10
    save_file(tensors, folder / "model.safetensors")
    return folder


def run(folder, prompts, **flags):
    with seamline.Engine(folder, transport="local", max_total_tokens=256, **flags) as engine:
        sampling = GREEDY | {"max_new_tokens": 4, "logit_bias": {POISON: -100}}
        return engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["one rank", "dp and all-to-all", "tp3"])
@pytest.mark.parametrize("fault", ["overflow", "nan"])
def test_only_the_request_that_leaves_the_grid_fails(fault, layout, tiny, tmp_path):
    folder = poisoned(tiny("qwen3_moe"), tmp_path / "model", fault)
    first, failed, last = run(folder, [HEALTHY[0], [20, POISON, 22], HEALTHY[1]], exact=True, **layout)
    assert failed["meta_info"]["finish_reason"]["type"] == "abort"
    assert "range of exact mode's grid" in failed["meta_info"]["finish_reason"]["message"]
    for result, alone in zip((first, last), run(folder, HEALTHY, exact=True), strict=True):
        assert result["meta_info"]["output_token_logprobs"] == alone["meta_info"]["output_token_logprobs"]
        assert len(result["output_ids"]) == 4


def test_without_exact_mode_the_same_large_value_is_no_fault(tiny, tmp_path):
    [result] = run(poisoned(tiny("qwen3_moe"), tmp_path / "model", "overflow"), [[20, POISON, 22]])
    assert result["meta_info"]["finish_reason"]["type"] == "length"


@pytest.mark.parametrize("tensor", ["weight", "e_score_correction_bias"])
def test_a_nan_in_a_router_fails_the_request_though_other_experts_could_be_chosen(tensor, tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.1.mlp.gate.{tensor}"][3] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    [result] = run(folder, HEALTHY[:1], exact=True)
    assert result["meta_info"]["finish_reason"]["type"] == "abort"
