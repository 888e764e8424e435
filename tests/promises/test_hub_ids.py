"""MODEL may be a hub id. The hub is a stand-in on a loopback port."""

import pytest

from tests.checkpoint.test_locate import MODEL, hub  # noqa: F401 - a fixture
from tests.promises.inside import json_of
from tests.promises.test_commands import PLANNING, QUICK


@pytest.fixture
def published(hub, tiny):  # noqa: F811
    hub.files = {name: (tiny("llama") / name).read_bytes() for name in ("config.json", "model.safetensors")}
    return hub


@pytest.mark.parametrize("command", PLANNING)
def test_a_planning_command_downloads_the_config_and_nothing_else(command, published):
    published.files["tokenizer.json"] = published.files["generation_config.json"] = b"{}"
    assert json_of(f"{command} {MODEL} {QUICK[command]}")["notes"] == []
    assert {path.rpartition("/")[2] for path in published.requests if "/resolve/" in path} == {"config.json"}


def test_a_hub_id_gives_what_its_folder_gives(published, tiny):
    assert json_of(f"generate {MODEL} {QUICK['generate']}") == json_of(f"generate {tiny('llama')} {QUICK['generate']}")
    assert any(path.endswith("model.safetensors") for path in published.requests)
