"""Faults of loading, met through a whole engine and not only in the reader that guards against them."""

import json

import pytest
from safetensors.torch import load_file, save_file

from seamline.checkpoint.index import INDEX
from tests.models.test_spellings import copy_of
from tests.support.oracle import TOLERANCE, assert_matches_expected
from tests.support.tiny_configs import without
from tests.system.interface.inside import watching
from tests.system.interface.scores import scores, start, transformers_model, transformers_scores

YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def test_every_spelling_of_rope_gives_transformers_logits_and_an_unknown_type_none(tiny, tmp_path):
    def flag_name(name, **rope):
        return copy_of(tiny("llama"), tmp_path / name, lambda config: without(config, "rope_theta") | rope)

    nested = flag_name("nested", rope_parameters={"rope_type": "yarn", "rope_theta": 40.0, **YARN})
    old, new = (flag_name(key, rope_theta=40.0, rope_scaling={key: "yarn", **YARN}) for key in ("type", "rope_type"))
    assert scores(old) == scores(new) == scores(nested)
    expected = pytest.approx(transformers_scores(transformers_model(nested)), abs=TOLERANCE)
    assert scores(nested) == expected != scores(flag_name("unscaled", rope_theta=40.0))
    for place in ("rope_scaling", "rope_parameters"):
        with pytest.raises(ValueError, match="spiral"):
            start(flag_name(place, **{place: {"rope_type": "spiral", "rope_theta": 40.0}}))


@pytest.fixture
def in_two_files(tiny, tmp_path):
    folder = copy_of(tiny("llama"), tmp_path)
    tensors = load_file(tiny("llama") / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: "late.safetensors" if ".layers.2." in name else "early.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def test_a_weight_file_outside_the_index_is_skipped(in_two_files, tiny):
    stale = {name: each + 1 for name, each in load_file(in_two_files / "late.safetensors").items()}
    save_file(stale, in_two_files / "stale.safetensors")
    assert scores(in_two_files) == scores(tiny("llama"))


@pytest.mark.parametrize("cut", [False, True], ids=["deleted", "cut short"])
def test_a_lost_shard_of_the_last_layer_is_named_before_any_weight_is_read(cut, in_two_files):
    late = in_two_files / "late.safetensors"
    data = late.read_bytes()
    late.unlink()
    if cut:
        late.write_bytes(data[:-100])
    with watching() as inside, pytest.raises(ValueError, match=r"late\.safetensors"):
        start(in_two_files)
    assert not inside.read


def test_unused_draft_layers_are_skipped_and_never_read(tiny):
    folder, draft = tiny("deepseek_v3_mtp"), "model.layers.3."
    assert any(name.startswith(draft) for name in load_file(folder / "model.safetensors"))
    with watching() as inside:
        assert_matches_expected(folder, threads=1)
    assert inside.numbered("model.layers.") == [[0, 1, 2]]
