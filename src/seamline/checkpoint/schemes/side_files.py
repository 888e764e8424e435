"""Gathers a `quantization_config` from the places where tools have left its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seamline.checkpoint.contents import AUTO_ROUND_CONFIG, AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG
from seamline.checkpoint.files import read_json
from seamline.checkpoint.section import Section

Json = dict[str, Any]


def gather_quantization_config(folder: Path, config: Mapping[str, Any]) -> Any:
    """`config` is what config.json holds, and it has the last word. None if the weights are plain floats."""
    own = config.get("quantization_config")
    if own is None:
        in_config = _early_compressed_tensors_settings(config)
        return in_config or _modelopt_settings(folder) or _gptq_or_awq_settings(folder) or _copied_settings(folder)
    if not isinstance(own, dict):  # whoever reads it says what is wrong
        return own
    if own.get("quant_method") == "gptq":  # transformers used to drop keys that it did not know, such as the format
        return _gptq_or_awq_settings(folder) | own
    if own.get("quant_method") == "fp8" and "expert_dtype" in config:  # as in DeepSeek-V4
        return {"expert_dtype": config["expert_dtype"]} | own
    return own


def _early_compressed_tensors_settings(config: Mapping[str, Any]) -> Json:
    """Its early releases had a key of their own. Without groups, that describes only sparsity."""
    settings = config.get("compression_config")
    if not isinstance(settings, dict) or "config_groups" not in settings:
        return {}
    return {"quant_method": "compressed-tensors"} | settings


def _modelopt_settings(folder: Path) -> Json:
    """Empty if it has quantised only the cache."""
    settings = Section.of_file(MODELOPT_CONFIG, _read_if_there(folder / MODELOPT_CONFIG))
    if settings.has("quantization"):
        settings = settings.section("quantization")
    return {"quant_method": "modelopt"} | settings.values if settings.has("quant_algo") else {}


def _gptq_or_awq_settings(folder: Path) -> Json:
    """Early releases of AutoGPTQ and AutoAWQ wrote no quant_method. Their names for the bits tell them apart."""
    settings = _read_if_there(folder / GPTQ_CONFIG) or _read_if_there(folder / AWQ_CONFIG)
    for key, method in (("w_bit", "awq"), ("bits", "gptq"), ("wbits", "gptq")):
        if key in settings:
            return {"quant_method": method} | settings
    return {}


def _copied_settings(folder: Path) -> Json | None:
    """auto-round saves a copy of the whole `quantization_config`."""
    settings = _read_if_there(folder / AUTO_ROUND_CONFIG)
    return settings if "quant_method" in settings else None


def _read_if_there(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
