"""auto-round's own `quant_method`, whose `packing_format` says which other tool's tensors it wrote."""

import re
from collections import defaultdict
from collections.abc import Callable

from seamline.checkpoint.schemes.compressed_tensors import MXFP4_PACKED, NVFP4_PACKED
from seamline.checkpoint.schemes.floats import fp8_encoding
from seamline.checkpoint.schemes.gptq import Encodings, ZeroPoints, awq_encodings, block_targets, gptq_encodings
from seamline.checkpoint.schemes.rules import Rule
from seamline.checkpoint.schemes.tiles import MICRO
from seamline.checkpoint.section import Section

_UNQUANTIZED_BITS = 16
_INHERITED_KEYS = ("bits", "group_size", "data_type", "act_bits")
_PLAIN_NAME = re.compile(r"[\w.]+")


def _float_encodings(settings: Section) -> Encodings:
    if settings.choice("data_type", ("nv_fp", "nv_fp4", "mx_fp", "mx_fp4", "mx_fp8")).startswith("nv"):
        settings.require("bits", 4)
        return (NVFP4_PACKED,)
    settings.require("bits", 4, 8)
    return (MXFP4_PACKED if settings.size("bits") == 4 else fp8_encoding(MICRO),)


def _integers(encodings_of: Callable[[Section], Encodings]) -> Callable[[Section], Encodings]:
    def checked(settings: Section) -> Encodings:
        settings.require("data_type", "int")
        settings.require("act_bits", 16, 32)  # or each module has scales for its inputs
        return encodings_of(settings)

    return checked


_GPTQ = _integers(lambda settings: gptq_encodings(settings, ZeroPoints.WRAPPED))
_GPTQ_V2 = _integers(lambda settings: gptq_encodings(settings, ZeroPoints.AS_THEY_ARE))
_ENCODINGS_BY_PACKING = {
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptq": _GPTQ,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": _integers(awq_encodings),
    "auto_round:awq": _integers(awq_encodings),
    "auto_round:llm_compressor": _float_encodings,
}


def auto_round_rules(scheme: Section) -> list[Rule]:
    for rotation in ("rotation_config", "spinquant_config"):
        scheme.require(rotation, {})
    # Nothing in the tensors shows whether zero points are stored less one, so the packing has no default.
    encodings_of = _ENCODINGS_BY_PACKING[scheme.choice("packing_format", _ENCODINGS_BY_PACKING)]
    inherited = {key: scheme.values.get(key) for key in _INHERITED_KEYS}

    targets_by_encodings = defaultdict(list)
    extra_config = scheme.section("extra_config")  # other settings, by a module's name or by a pattern
    for key in extra_config.keys:
        settings = extra_config.section(key).with_defaults(**inherited)
        is_quantized = settings.size("bits") < _UNQUANTIZED_BITS
        target = key if _PLAIN_NAME.fullmatch(key) else f"re:{key}"
        targets_by_encodings[encodings_of(settings) if is_quantized else ()].append(target)
    rules = [Rule(tuple(targets), encodings) for encodings, targets in targets_by_encodings.items()]
    return [*rules, Rule(block_targets(scheme), encodings_of(scheme))]
