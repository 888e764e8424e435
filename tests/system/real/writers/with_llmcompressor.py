"""Writes checkpoints with llm-compressor, and unpacks them with compressed-tensors."""

import json

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import match_name
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils.dev import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.system.real.writers.common import calibration, modules_in, write_cases

ROUTERS = "re:.*router.*"


def group(preset, *targets, **weights):
    scheme = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump(exclude_unset=True) | weights)
    return scheme


def recipe(*groups, modifier=QuantizationModifier, ignore=("lm_head", ROUTERS), **options):
    config_groups = {f"group_{index}": each for index, each in enumerate(groups)}
    return modifier(config_groups=config_groups, ignore=list(ignore), **options)


CASES = {
    "whole-w4a16": lambda: recipe(group("W4A16_ASYM", group_size=32)),
    "smollm2-w4a16-gptq": lambda: recipe(group("W4A16", group_size=64), modifier=GPTQModifier, actorder="weight"),
    "smollm2-widths": lambda: recipe(
        group("W2A16", "re:.*q_proj", group_size=32, symmetric=False),
        group("W3A16", "re:.*[kv]_proj", group_size=64, symmetric=False),
        group("W5A16", "re:.*o_proj", group_size=64),
        group("W6A16", "re:.*gate_proj", group_size=64, symmetric=False),
        group("W8A16", "re:.*up_proj", group_size=32),
        group("W4A16", "re:.*down_proj", group_size=64),
    ),
    "smollm2-w8a8": lambda: recipe(group("W8A8")),
    "smollm2-nvfp4": lambda: recipe(group("NVFP4")),
    "smollm2-mxfp4": lambda: recipe(group("MXFP4A16")),
    "smollm2-fp8-dynamic": lambda: recipe(group("FP8_DYNAMIC")),
    "smollm2-fp8-block": lambda: recipe(group("FP8_BLOCK")),
    "smollm2-mixed": lambda: recipe(
        group("FP8", "re:.*[qkv]_proj"), group("MXFP8", "re:.*o_proj"), group("NVFP4A16", "re:.*mlp.*_proj")
    ),
    "smollm2-vocabulary": lambda: recipe(group("W4A16", "Linear", "Embedding", group_size=64), ignore=()),
    "granite-w4a16": lambda: recipe(group("W4A16")),
}


def write(source, folder, make_recipe):
    modifier = make_recipe()
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    needs_data = isinstance(modifier, GPTQModifier) or modifier.resolved_config.requires_calibration_data()
    ids = calibration(source)
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) if needs_data else None
    oneshot(model=model, processor=tokenizer, recipe=modifier, dataset=data, num_calibration_samples=len(ids))
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


def dequantize(folder):
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    groups = list(config.config_groups.values())
    for module, tensors in modules_in(folder).items():
        if "weight_scale" in tensors:
            scheme = next(
                (each for each in groups if any(match_name(module, name) for name in each.targets)), groups[0]
            )
            compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
            yield module, compressor.decompress(tensors, scheme)["weight"]


if __name__ == "__main__":
    write_cases("llmcompressor", CASES, write, dequantize)
