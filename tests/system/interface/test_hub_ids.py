"""MODEL may be a hub id. The hub is a stand-in on a loopback port."""

import pytest

import seamline
from tests.checkpoint.test_locate import MODEL, hub  # noqa: F401 - a fixture
from tests.system.interface.inside import json_of
from tests.system.interface.test_commands import PLANNING, QUICK


@pytest.fixture
def published(hub, tiny):  # noqa: F811
    hub.files = {name: (tiny("llama") / name).read_bytes() for name in ("config.json", "model.safetensors")}
    return hub


@pytest.mark.parametrize("command", PLANNING)
def test_a_planning_command_downloads_the_config_and_nothing_else(command, published):
    published.files["tokenizer.json"] = published.files["generation_config.json"] = b"{}"
    assert json_of(f"{command} {MODEL} {QUICK[command]}")["notes"] == []
    assert {path.rpartition("/")[2] for path in published.requests if "/resolve/" in path} == {"config.json"}


def test_a_config_that_was_cached_before_its_branch_moved_is_not_joined_to_the_later_weights(published, tiny):
    json_of(f"plan {MODEL} {QUICK['plan']}")
    published.commit = "d" * 40
    published.files = {name: (tiny("qwen3") / name).read_bytes() for name in published.files}
    assert json_of(f"generate {MODEL} {QUICK['generate']}") == json_of(f"generate {tiny('qwen3')} {QUICK['generate']}")


def test_a_model_that_its_config_rules_out_is_refused_before_its_weights_are_downloaded(published):
    with pytest.raises(ValueError, match="gelu"):
        seamline.Engine(MODEL, json_model_override_args='{"hidden_act": "gelu"}')
    assert not any(path.endswith("model.safetensors") for path in published.requests)


def test_a_hub_id_gives_what_its_folder_gives(published, tiny):
    assert json_of(f"generate {MODEL} {QUICK['generate']}") == json_of(f"generate {tiny('llama')} {QUICK['generate']}")
    assert any(path.endswith("model.safetensors") for path in published.requests)
