"""Where links may take an index. tests/checkpoint/test_tensors.py has the paths that it may not spell."""

import json

import pytest
import torch
from safetensors.torch import save_file

from seamline.checkpoint.contents import INDEX
from seamline.checkpoint.tensors import Tensors, TensorSlice
from seamline.errors import CheckpointError

WEIGHT = torch.arange(3.0)
SNAPSHOT = "hub/models--a--b/snapshots/0abc"


def laid_out(root, folder, named, stored, links, index=None):
    """The index in `folder` names one file, whose bytes lie at `stored`. Paths are within `root`, as are the links."""
    for path in (stored, index or f"{folder}/{INDEX}", *links):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
    save_file({"w": WEIGHT}, root / stored)
    (root / (index or f"{folder}/{INDEX}")).write_text(json.dumps({"weight_map": {"w": named}}))
    for link, target in links.items():
        (root / link).symlink_to(target.format(root=root))
    return root / folder


@pytest.mark.parametrize(
    "layout",
    [
        ("m", "parts/a.safetensors", "m/parts/a.safetensors", {}),
        ("m", "a.safetensors", "m/.git/annex/x", {"m/a.safetensors": ".git/annex/x"}),
        ("link", "a.safetensors", "m/a.safetensors", {"link": "m"}, f"m/{INDEX}"),
        (SNAPSHOT, "a.safetensors", "hub/models--a--b/blobs/1", {f"{SNAPSHOT}/a.safetensors": "../../blobs/1"}),
        (
            *(SNAPSHOT, "a.safetensors", "hub/blobs/5a/5af5"),
            {f"{SNAPSHOT}/a.safetensors": "../../blobs/1", "hub/models--a--b/blobs/1": "../../blobs/5a/5af5"},
        ),
        ("m", "a.safetensors", "disk/a.safetensors", {"m/a.safetensors": "{root}/disk/a.safetensors"}),
        ("m", "a.safetensors", "store/1/x", {"m/a.safetensors": "../store/1/x", f"m/{INDEX}": "../store/2"}, "store/2"),
    ],
    ids=["subfolder", "link within", "linked folder", "hub", "hub's shared blobs", "another disk", "store of links"],
)
def test_a_models_own_files_are_read_through_links(layout, tmp_path):
    assert torch.equal(Tensors.open(laid_out(tmp_path, *layout)).read(TensorSlice.whole("w", 3)), WEIGHT)


@pytest.mark.parametrize(
    "layout",
    [
        ("m", "up/other/a.safetensors", "other/a.safetensors", {"m/up": ".."}),
        ("m", "up/blobs/a.safetensors", "blobs/a.safetensors", {"m/up": "{root}"}),
        ("m", "up/a.safetensors", "m2/a.safetensors", {"m/up": "../m2"}),
    ],
    ids=["folder", "folder to blobs", "namesake"],
)
def test_an_index_cannot_leave_through_a_linked_folder(layout, tmp_path):
    with pytest.raises(CheckpointError, match="a link takes that outside its folder"):
        Tensors.open(laid_out(tmp_path, *layout))


@pytest.mark.parametrize("named", ["a.safetensors", "x" * 300 + ".safetensors"], ids=["loop", "long name"])
def test_a_path_that_leads_nowhere_is_a_missing_file(named, tmp_path):
    with pytest.raises(CheckpointError, match="is missing"):
        Tensors.open(laid_out(tmp_path, "m", named, "m/b", {"m/a.safetensors": "a.safetensors"}))
