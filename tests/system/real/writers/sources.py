"""Cuts the published models to their first layers, for the other tools to quantise."""

import json
import re
import shutil
import sys
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from seamline.checkpoint.locate import locate
from tests.support.families import GRANITE, SMOLLM2


def cut(model, layers, folder, tied=True):
    source = locate(model, weights=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers, "tie_word_embeddings": tied}))
    tensors = {}
    for path in source.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118, since it is no dict
                layer = re.match(r"model\.layers\.(\d+)", name)
                if not layer or int(layer[1]) < layers:
                    tensors[name] = file.get_tensor(name)
    if not tied:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    root = Path(sys.argv[1]) / "sources"
    cut(SMOLLM2, 30, root / "whole")
    cut(SMOLLM2, 2, root / "smollm2")
    cut(SMOLLM2, 1, root / "untied", tied=False)
    cut(GRANITE, 2, root / "granite")
