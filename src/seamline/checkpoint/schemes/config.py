"""What a `quantization_config` says: which modules are quantised, and how each is stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from seamline.checkpoint.schemes.auto_round import auto_round_rules
from seamline.checkpoint.schemes.compressed_tensors import compressed_tensors_rules
from seamline.checkpoint.schemes.encoding import Encoding
from seamline.checkpoint.schemes.floats import TILE_BY_FP8_METHOD, fp8_rules, mxfp4_rules
from seamline.checkpoint.schemes.gptq import awq_rules, gptq_rules
from seamline.checkpoint.schemes.modelopt import modelopt_rules, requantized_expert_rules
from seamline.checkpoint.schemes.rules import ModuleList, Rule
from seamline.checkpoint.section import Section
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.formats import FLOAT32, Format
from seamline.values import one_of

_RULES_BY_METHOD: dict[str, Callable[[Section], list[Rule]]] = {
    "awq": awq_rules,
    "gptq": gptq_rules,
    "auto-round": auto_round_rules,
    "compressed-tensors": compressed_tensors_rules,
    "modelopt": modelopt_rules,
    "mxfp4": mxfp4_rules,
    **dict.fromkeys(TILE_BY_FP8_METHOD, fp8_rules),
}
_SKIP_LIST_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


def parse_rules(scheme: Section) -> list[Rule]:
    """Raises CheckpointError, which names the setting, for a scheme that cannot be loaded."""
    method = scheme.text("quant_method", default="modelopt" if scheme.has("quant_algo") else None).lower()
    rules_of = _RULES_BY_METHOD.get("modelopt" if method.startswith("modelopt") else method)
    if not rules_of:
        raise CheckpointError(f"Use a checkpoint whose quant_method is {one_of(_RULES_BY_METHOD)}.")
    scheme.require("fmt", "e4m3", "float8_e4m3fn")
    skipped = tuple(module for key in _SKIP_LIST_KEYS for module in scheme.texts(key))
    rules = [*requantized_expert_rules(scheme), *rules_of(scheme)]
    return [Rule(skipped, ()), *rules] if skipped else rules


class Scheme:
    def __init__(self, rules: Sequence[Rule], name_map: WeightNameMap) -> None:
        self._name_map = name_map
        self._rules = [(None if targets is None else ModuleList(targets, name_map), each) for targets, each in rules]
        self.encodings = list(dict.fromkeys(encoding for rule in rules for encoding in rule.encodings))
        self.format_names = list(dict.fromkeys(rule.encodings[0].values.name for rule in rules if rule.encodings))

    @property
    def has_integers(self) -> bool:
        return any(encoding.values.is_integer for encoding in self.encodings)

    @property
    def has_inputs_first(self) -> bool:
        """Whether codes are stored transposed, so that reading a few outputs passes over a whole matrix."""
        return any(encoding.codes.inputs_first for encoding in self.encodings)

    def format(
        self, weight: str, shape: tuple[int, ...], dtype: str, transposed: bool = False, is_bulk: bool = True
    ) -> Format | None:
        """What to expect of a weight, before the files are there to tell. None is plain floats, of the model's `dtype`.

        A weight outside the bulk, such as the LM head, is taken for quantised only where the config names it.
        """
        encodings = self._encodings_of([weight], is_bulk)
        if not encodings:
            return None
        encoding = encodings[0]
        if transposed and not encoding.is_fp8:
            return FLOAT32
        if transposed:
            encoding = encoding.transposed
        scale_dtypes = tuple(dtype if part.follows_model else part.dtypes[0] for part in encoding.scales)
        return encoding.format(shape[-1], scale_dtypes)

    def encodings_of_stored(self, weight: str) -> tuple[Encoding, ...]:
        """Those that the config allows a weight, which has the checkpoint's own name."""
        return self._encodings_of([weight, self._name_map.rename(weight)], is_bulk=True)

    def _encodings_of(self, names: Sequence[str], is_bulk: bool) -> tuple[Encoding, ...]:
        modules = {name.removesuffix(".weight") for name in names}
        for targets, encodings in self._rules:
            if is_bulk if targets is None else any(module in targets for module in modules):
                return encodings
        return ()
