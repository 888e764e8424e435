"""Intern-S2-Mobius with a bank of experts for each layer is Qwen3.5-MoE, whose draft is held to transformers."""

import json
import random
import re

from safetensors.torch import load_file, save_file

import seamline
from tests.support.drafts import steered, with_next_n
from tests.support.oracle import GREEDY

PROMPT = list(range(20, 39))


def draws_of(folder, text, **layout):
    flags = {"speculative_algorithm": "NEXTN", "exact": True, "transport": "local", "max_total_tokens": 64}
    with steered([text], random.Random(0)) as draws, seamline.Engine(folder, threads=1, **flags, **layout) as engine:
        engine.generate(input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": 8})
    return draws


def test_its_draft_layer_has_experts_of_its_own(tiny, tmp_path):
    qwen = with_next_n(tiny("qwen3_5_moe"))
    config = json.loads((qwen / "config.json").read_text())
    text_config = config["text_config"]
    text_config |= {f"mtp_{key}": text_config[key] for key in ("num_experts", "num_experts_per_tok")}
    text_config["num_blocks"] = text_config["num_hidden_layers"]
    config["architectures"] = ["InternS2MobiusForConditionalGeneration"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    routed = re.compile(r"(?<=language_model\.)layers\.(\d+)\.mlp\.(?=gate\.|experts\.)")
    tensors = load_file(qwen / "model.safetensors")
    save_file({routed.sub(r"meta_mlp.\1.", name): tensors[name] for name in tensors}, tmp_path / "model.safetensors")

    with seamline.Engine(qwen, exact=True, threads=1, max_total_tokens=64) as engine:
        text = PROMPT + engine.generate(input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": 8})["output_ids"]
    expected = draws_of(qwen, text)
    assert expected
    assert draws_of(tmp_path, text, tp_size=2, ep_size=2) == expected
