"""Changes of one key of a family's config: left out, null, under an alias, or given another value."""

import copy
import json
import typing
from dataclasses import dataclass

from tests.models.reference_models import forms_of
from tests.support.tiny_families import FAMILIES

LEFT_OUT = "left out"

# Keys of bookkeeping and of training, and sizes that every tensor's shape confirms. Towers have their own tests.
_PASSED_OVER = """
    architectures model_type transformers_version dtype vision_config audio_config use_cache
    initializer_range attention_dropout output_router_logits router_aux_loss_coef
    vocab_size hidden_size num_hidden_layers
"""
PASSED_OVER = set(_PASSED_OVER.split())

# Values to try where the present one suggests none.
OTHER_VALUES = {
    "hidden_act": ["gelu"],
    "mlp_hidden_act": ["gelu"],
    "mamba_hidden_act": ["gelu"],
    "topk_method": ["greedy", "group_limited_greedy"],
    "gating": ["per-head", "per-element", False],
    "hybrid_override_pattern": ["E*M-M"],
    "moe_layers_enum": ["0,2"],
    "sliding_window": [5],
    "partial_rotary_factor": [0.5, 0.25],
    "time_step_limit": [[0.05, 0.2], [0.0, 1e308]],
    "mscale": [0.5, 0.0],
    "mscale_all_dim": [0.5, 0.0],
    "topk_group": [1, 2],
    "mlp_only_layers": [[1]],
    "rope_type": ["default"],
}

# Keys that transformers reads of some families, but that their configs need not have. Each is tried on every family.
UNLISTED = {
    "is_causal": False,
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 32,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "per_layer_config": {"1": {"rms_norm_eps": 0.1}},
    "sliding_window": 5,
    "index_topk_pattern": "FSSF",
}


@dataclass(frozen=True)
class Change:
    form: str  # "published" or "saved"
    path: tuple[str, ...]
    value: object
    alias: str | None = None  # another name of the key, under which the value is given
    overrides: bool = False  # whether Seamline gets the change as an override, and not in config.json

    def __str__(self):
        alias = f" as {self.alias}" if self.alias else ""
        overridden = " overridden" if self.overrides else ""
        return f"{self.form} {'.'.join(self.path)}{alias}{overridden}: {json.dumps(self.value)}"

    def is_named_in(self, message, aliases):
        return any(key in message for key in aliases.names(*self.path) if key != "text_config")

    def applied_to(self, config, use_alias=True):
        config = owner = copy.deepcopy(config)
        for key in self.path[:-1]:
            owner = owner.setdefault(key, {})
        owner.pop(self.path[-1], None)
        if self.value != LEFT_OUT:
            owner[self.alias if self.alias and use_alias else self.path[-1]] = self.value
        return config


def changes_of(name):
    forms = forms_of(name)
    text_class = type(FAMILIES[name].reference_config().get_text_config())
    aliases = [*text_class.attribute_map.items(), *((key, alias) for alias, key in text_class.attribute_map.items())]
    published = dict(_entries(forms["published"]))
    for form, config in forms.items():
        for path, value in _entries(config):
            if form == "saved" and path in published and published[path] == value:
                yield Change(form, path, LEFT_OUT)
                continue
            others = _other_values(path[-1], value, text_class)
            yield from (Change(form, path, each) for each in (LEFT_OUT, None, *others) if each != value)
            is_decoders_key = path[:-1] == _text_path(config)
            own_aliases = [alias for key, alias in aliases if key == path[-1] and is_decoders_key]
            for alias in own_aliases:
                yield Change(form, path, value, alias)
                yield from (Change(form, path, other, alias, overrides=True) for other in others[:1])
    text = _text_path(forms["published"])
    for key, value in UNLISTED.items():
        # Beside a rope_scaling transformers forgets the base in rope_parameters, and Seamline keeps it.
        if (*text, key) not in published and not (key == "rope_scaling" and (*text, "rope_parameters") in published):
            yield Change("published", (*text, key), value)


def _text_path(config):
    """Where the decoder's keys lie."""
    return ("text_config",) if "text_config" in config else ()


def _entries(config, path=()):
    for key, value in config.items():
        if key not in PASSED_OVER and not key.endswith(("_token_id", "_token_index")):
            if key != "text_config":
                yield (*path, key), value
            if isinstance(value, dict):
                yield from _entries(value, (*path, key))


def _other_values(key, value, config_class):
    if key in OTHER_VALUES:
        return [other for other in OTHER_VALUES[key] if other != value]
    if value is None:
        declared = config_class.__dataclass_fields__.get(key)
        kinds = typing.get_args(declared.type) if declared else ()
        return [other for other in (True, 8, 0.5) if type(other) in kinds]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value or 1, 0] if value < 3 else [2 * value]
    if isinstance(value, float):
        return [0.1 if abs(value) < 1e-3 else value / 2]
    if isinstance(value, list) and value:
        return [value[1:] + value[:1], value[:1] * len(value)]
    return []
