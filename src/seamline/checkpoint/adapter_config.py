"""A PEFT adapter's adapter_config.json: its ranks and scales, and the options that would make it more than LoRA."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seamline.checkpoint.contents import ADAPTER_CONFIG
from seamline.checkpoint.files import brief, read_json
from seamline.checkpoint.patterns import Pattern
from seamline.checkpoint.section import is_finite, is_size
from seamline.errors import CheckpointError

MOST_RANK = 4096
MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve that."

_READ = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_parameters", "peft_version"}
# The saved tensors show what was targeted, and the rest matters only in training.
_PASSED_OVER = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
# The other ways to initialise an adapter, such as PiSSA, also change the model's own weights.
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        self._values = {key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if value is not None}
        for key, value in sorted(self._values.items(), key=lambda item: item[0] != "peft_type"):
            if value and key not in _READ | _PASSED_OVER and value not in _ALLOWED.get(key, ()):
                raise CheckpointError(f"It has {key} {brief(value)}, and Seamline implements only plain LoRA. {MERGE}")
        self.base: str = self._get("base_model_name_or_path", "", lambda name: isinstance(name, str), "text")
        self._parameters: list[str] = self._get("target_parameters", [], _is_names, "a list of names")
        self._rslora: bool = self._get("use_rslora", False, lambda value: isinstance(value, bool), "true or false")
        self._rank = self._by_module("r", "rank_pattern", _is_rank, f"a whole number from 1 to {MOST_RANK}")
        self._alpha = self._by_module("lora_alpha", "alpha_pattern", _is_number, "a number")

    def rank(self, module: str) -> int:
        return int(self._rank(module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return float(self._alpha(module) / (math.sqrt(rank) if self._rslora else rank))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    @property
    def may_swap_factors(self) -> bool:
        """Before 0.19.1, PEFT could take the first axis of each stacked expert for its inputs."""
        return [int(part) for part in re.findall(r"\d{1,9}", str(self._values.get("peft_version")))] < [0, 19, 1]

    def _by_module(self, key: str, exceptions: str, valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
        """The value of the first pattern that matches the end of a module's name, or else that of `key`."""

        def all_valid(values: Any) -> bool:
            return isinstance(values, dict) and all(map(valid, values.values()))

        usual, values = self._get(key, 8, valid, wanted), self._get(exceptions, {}, all_valid, f"{wanted} by module")
        source = f"A key of its {exceptions}"
        patterns = [(Pattern(rf"(.*\.)?({pattern})$", source), value) for pattern, value in values.items()]
        return lambda module: next((value for pattern, value in patterns if pattern.starts(module)), usual)

    def _get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        if not valid(value := self._values.get(key, default)):
            raise CheckpointError(f"Its {key} cannot be {brief(value)}. Give {wanted} in {ADAPTER_CONFIG}.")
        return value


def _is_rank(value: Any) -> bool:
    return is_size(value, 1, MOST_RANK)


def _is_number(value: Any) -> bool:
    return is_finite(value) and abs(value) < 2**63


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
