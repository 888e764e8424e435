"""NVIDIA ModelOpt's checkpoints, whose `quant_algo` names the encoding."""

from collections import defaultdict
from collections.abc import Callable

from seamline.checkpoint.schemes.encoding import Encoding
from seamline.checkpoint.schemes.floats import fp8_encoding, mxfp4_encoding, nvfp4_encoding
from seamline.checkpoint.schemes.rules import ROUTED_EXPERTS, Rule
from seamline.checkpoint.schemes.tiles import CHANNEL, MICRO, TENSOR, Tile
from seamline.checkpoint.section import Section

_MIXED = "MIXED_PRECISION"


def _fp8_blocks(settings: Section) -> Encoding:
    side = settings.size("group_size", default=128)
    return fp8_encoding(Tile(side, side))


def _nvfp4(settings: Section) -> Encoding:
    return nvfp4_encoding("", "_scale_2", divides=False, group_size=settings.size("group_size", default=16))


# Some differ only in how they round activations.
_ENCODING_BY_ALGORITHM: dict[str, Callable[[Section], Encoding]] = {
    "FP8": lambda _: fp8_encoding(TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda _: fp8_encoding(CHANNEL),
    "FP8_PB_WO": _fp8_blocks,
    "MXFP8": lambda _: fp8_encoding(MICRO),
    "NVFP4": _nvfp4,
    "W4A16_NVFP4": _nvfp4,
    "MXFP4": lambda _: mxfp4_encoding(""),
    "W4A16_MXFP4": lambda _: mxfp4_encoding(""),
}


def modelopt_rules(scheme: Section) -> list[Rule]:
    if scheme.choice("quant_algo", (*_ENCODING_BY_ALGORITHM, _MIXED)) != _MIXED:
        return [Rule(None, (_encoding(scheme, "quant_algo"),))]
    layers = scheme.section("quantized_layers")
    modules_by_settings = defaultdict(list)  # it lists every expert, in a few ways
    for module, settings in layers.values.items():
        modules_by_settings[repr(settings)].append(module)
    modules_by_encoding = defaultdict(list)
    for modules in modules_by_settings.values():
        modules_by_encoding[_encoding(layers.section(modules[0]), "quant_algo")].extend(modules)
    return [Rule(tuple(modules), (encoding,)) for encoding, modules in modules_by_encoding.items()]


def requantized_expert_rules(scheme: Section) -> list[Rule]:
    """ModelOpt may quantise only the experts of a checkpoint that keeps its own `quant_method`."""
    return [Rule(ROUTED_EXPERTS, (_encoding(scheme, "moe_quant_algo"),))] if scheme.has("moe_quant_algo") else []


def _encoding(settings: Section, key: str) -> Encoding:
    algorithm = settings.choice(key, _ENCODING_BY_ALGORITHM)
    settings.require("pre_quant_scale", False)  # a factor for each input, which no format holds
    settings.require("has_zero_point", False)
    return _ENCODING_BY_ALGORITHM[algorithm](settings)
