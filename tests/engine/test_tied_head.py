"""A tied head may or may not be stored. An untied one must be."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import seamline
from tests.system.interface.scores import scores, transformers_model, transformers_scores


@pytest.mark.parametrize("pp_size", [1, 2])
@pytest.mark.parametrize("stored", [False, True])
def test_a_tied_head_gives_transformers_logprobs_whether_or_not_it_is_stored(tiny, tmp_path, stored, pp_size):
    folder = shutil.copytree(tiny("llama"), tmp_path / "tied")
    tensors = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in tensors
    if stored:
        copy = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
        (folder / "model.safetensors").unlink()  # the tensors are still mapped from it
        save_file(tensors | copy, folder / "model.safetensors")
    case = json.loads((folder / "expected.json").read_text())["cases"][-1]
    params = {"temperature": 0, "max_new_tokens": len(case["tokens"])}
    with seamline.Engine(folder, pp_size=pp_size, transport="local", max_total_tokens=128) as engine:
        result = engine.generate(input_ids=case["prompt_ids"], sampling_params=params, return_logprob=True)
    logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(case["logprobs"], abs=1e-4)


def test_an_untied_model_without_a_head_is_refused_by_the_tensors_name(tiny):
    with pytest.raises(seamline.InputError, match=r"lm_head\.weight"):
        seamline.Engine(tiny("llama"), json_model_override_args='{"tie_word_embeddings": false}')


@pytest.mark.parametrize("kept", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_stored_head_that_is_alone_or_has_been_tuned_apart_is_the_one_that_counts(tiny, tmp_path, kept):
    folder = shutil.copytree(tiny("llama"), tmp_path / "tied")
    tensors = load_file(tiny("llama") / "model.safetensors")
    embedding = tensors.pop("model.embed_tokens.weight")
    ends = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.roll(1, 0)}
    save_file(tensors | {name: ends[name] for name in kept}, folder / "model.safetensors", {"format": "pt"})
    assert scores(folder) == pytest.approx(transformers_scores(transformers_model(folder)), abs=1e-4)
