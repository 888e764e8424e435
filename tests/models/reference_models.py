"""transformers' model for any tiny config, and how far Seamline is from it."""

import functools
import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights

from seamline.models.registry import families
from tests.support.families import RUNNABLE
from tests.support.oracle import random_texts
from tests.support.tiny_checkpoints import SELECTION_MARGIN, ClosestSelection, draw
from tests.support.tiny_families import FAMILIES
from tests.support.tiny_recipes import Family
from tests.system.interface.scores import scores

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

# The families whose own config transformers reads. It reads Step-3.5's as a part of Step-3.7's.
READ_BY_TRANSFORMERS = [
    name
    for name in RUNNABLE
    if isinstance(FAMILIES[name], Family) and not (FAMILIES[name].emulation or FAMILIES[name].draft_norm)
] + ["step3p5"]


def aliases_of(name):
    return families()[FAMILIES[name].config["architectures"][0]].aliases


@functools.cache
def forms_of(name):
    """The config as its authors publish it, and as `save_pretrained` writes it from transformers' own keys alone."""
    family = FAMILIES[name]
    if family.emulation:
        return {"published": family.config}
    config = family.reference_config()
    saved = json.loads(config.to_json_string(), object_hook=config._decode_special_floats)
    text, known = saved.get("text_config", saved), {"head_dim", *type(config.get_text_config())().to_dict()}
    for key in text.keys() - known:
        del text[key]
    return {"published": family.config, "saved": saved | {"architectures": [family.model_class.__name__]}}


def empty_model(name, config):
    family = replace(FAMILIES[name], config=config)
    with no_init_weights():
        model = family.model_class._from_config(family.reference_config(), **EAGER).eval()
    model.tie_weights()
    return model


@torch.no_grad()
def random_model(name, config):
    family = replace(FAMILIES[name], config=config)
    model = family.model_class._from_config(family.reference_config(), **EAGER).eval()
    rng = torch.Generator().manual_seed(0)
    for key, tensor in sorted(model.state_dict().items(), key=lambda item: (item[0] == "lm_head.weight", item[0])):
        tensor.copy_(draw(key, tensor, rng))
    return model


@torch.no_grad()
def scored_text(model):
    """A text in which no choice of experts or keys is a near-tie, and its logprobs. None if none is found."""
    for text in random_texts(count=8, length=24):
        with ClosestSelection() as closest:
            logits = model(input_ids=torch.tensor([text]), use_cache=False).logits[0]
        if closest.margin >= SELECTION_MARGIN:
            return text, logits.double().log_softmax(-1)[range(len(text) - 1), text[1:]]
    return None


def save(name, model, folder, config=None):
    """By `save_pretrained`, and with `config` in place of the one that it writes."""
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    if FAMILIES[name].emulation:
        save_file(FAMILIES[name].publish(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def distance(folder, text, expected, overrides=None, **flags):
    found = scores(folder, text, json_model_override_args=json.dumps(overrides or {}), **flags)
    return float((torch.tensor(found) - expected).abs().max())
