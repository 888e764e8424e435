"""GPTQ's and AWQ's checkpoints. Both store `qweight`, `scales` and `qzeros` with inputs first."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from itertools import chain

from seamline.checkpoint.schemes.encoding import FLOAT_DTYPES, Encoding, Part
from seamline.checkpoint.schemes.packing import OUTPUTS, Packing
from seamline.checkpoint.schemes.rules import LM_HEAD, Rule
from seamline.checkpoint.schemes.tiles import CHANNEL, Tile
from seamline.checkpoint.section import MAX_SIZE, Section
from seamline.kernels.formats import integers
from seamline.values import TEXT, ListOf

Encodings = tuple[Encoding, ...]

_FORMAT_KEYS = ("checkpoint_format", "format", "version")  # in the order in which GPTQModel prefers them


class ZeroPoints(Enum):
    """GPTQ's first format stores each zero point less one. Its writers disagree on what becomes of a 0."""

    AS_THEY_ARE = "gptq_v2"
    WRAPPED = "AutoGPTQ"  # it becomes the largest number
    BORROWED = "GPTQModel"  # a whole word is subtracted from, so the next zero point also loses one


def gptq_rules(scheme: Section) -> list[Rule]:
    scheme.require("is_marlin_format", False)
    format_key = next(filter(scheme.has, _FORMAT_KEYS[:2]), _FORMAT_KEYS[0])
    meta = scheme.section("meta")
    writers = [meta.text("quantizer")] if meta.is_text("quantizer") else meta.texts("quantizer")
    if scheme.choice(format_key, ("gptq", "gptq_v2"), default="gptq") == "gptq_v2":
        zero_points = ZeroPoints.AS_THEY_ARE
    elif any(writer.lower().startswith("gptqmodel") for writer in writers):
        zero_points = ZeroPoints.BORROWED
    else:
        zero_points = ZeroPoints.WRAPPED
    scheme = scheme.with_defaults(static_groups=meta.flag("static_groups", default=False))
    return _rules(scheme, lambda settings: gptq_encodings(settings, zero_points))


def awq_rules(scheme: Section) -> list[Rule]:
    for key in _FORMAT_KEYS:
        scheme.require(key, "gemm", "GEMM")
    if scheme.text("backend", default="").lower().replace("_", "-") == "llm-awq":  # which packs its own way
        scheme.require("backend", "autoawq")
    return _rules(scheme, awq_encodings)


def gptq_encodings(settings: Section, zero_points: ZeroPoints) -> Encodings:
    """Symmetric weights have their zero points stored too, so `sym` changes nothing."""
    bits = _bits(settings, 2, 3, 4, 8)
    zeros = Packing(
        bits,
        axis=OUTPUTS,
        offset=int(zero_points is not ZeroPoints.AS_THEY_ARE),
        carries=zero_points is ZeroPoints.BORROWED and bits != 3,
    )
    consecutive = _encoding(settings, Packing(bits), zeros)
    # With static groups, act-order only visits the inputs in another order.
    if settings.flag("desc_act", default=False) and not settings.flag("static_groups", default=False):
        return (replace(consecutive, group_index=".g_idx", reorders=True),)
    return replace(consecutive, group_index=".g_idx"), consecutive


def awq_encodings(settings: Section) -> Encodings:
    packing = Packing(_bits(settings, 4), axis=OUTPUTS, interleaved=True)
    return (_encoding(settings, packing, packing),)


def block_targets(scheme: Section) -> tuple[str, ...] | None:
    """The ends of the quantised modules' names, if the config lists them."""
    lists = scheme.get(ListOf(ListOf(TEXT)), "modules_in_block_to_quantize", default=())
    return tuple(chain.from_iterable(lists)) or None


def _rules(scheme: Section, encodings_of: Callable[[Section], Encodings]) -> list[Rule]:
    scheme.require("pack_dtype", "int32", "torch.int32")
    scheme.require("rotation")
    scheme.require("adapter", {})
    usual = encodings_of(scheme)

    # GPTQModel's `dynamic` maps patterns to other settings. One that begins with "-:" leaves modules in floats.
    rules = []
    dynamic = scheme.section("dynamic")
    inherited = {key: scheme.values.get(key) for key in ("bits", "group_size", "desc_act", "static_groups")}
    for key in dynamic.keys:
        pattern = "re:" + (key[2:] if key.startswith(("+:", "-:")) else key)
        if key.startswith("-:"):
            rules.append(Rule((pattern,), ()))
            continue
        overrides = dynamic.section(key)
        for unchangeable in (*_FORMAT_KEYS, "pack_dtype", "adapter"):
            overrides.require(unchangeable, scheme.values.get(unchangeable))
        rules.append(Rule((pattern,), encodings_of(overrides.with_defaults(**inherited))))
    if scheme.flag("lm_head", default=False):
        rules.append(Rule(LM_HEAD, usual))
    return [*rules, Rule(block_targets(scheme), usual)]


def _encoding(settings: Section, codes: Packing, zeros: Packing) -> Encoding:
    group_size = settings.size("group_size", "q_group_size", default=128, minimum=-1, maximum=MAX_SIZE)
    tile = Tile(1, group_size) if group_size > 0 else CHANNEL
    return Encoding(
        integers(f"int{codes.bits}", codes.bits),
        Part((".qweight",), ("I32",), packing=codes, inputs_first=True),
        scales=(Part((".scales",), FLOAT_DTYPES, tile, inputs_first=True),),
        zero_points=Part((".qzeros",), ("I32",), tile, zeros, inputs_first=True),
    )


def _bits(settings: Section, *allowed: int) -> int:
    keys = ("bits", "w_bit", "wbits")
    for key in keys:
        settings.require(key, *allowed)
    return settings.size(*keys, default=4)
