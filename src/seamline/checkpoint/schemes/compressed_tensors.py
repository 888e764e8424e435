"""Checkpoints of the compressed-tensors library, which llm-compressor writes. Each group of modules has settings."""

from dataclasses import replace

from seamline.checkpoint.schemes.encoding import FLOAT_DTYPES, Encoding, Part
from seamline.checkpoint.schemes.floats import block_tile, fp8_encoding, mxfp4_encoding, nvfp4_encoding
from seamline.checkpoint.schemes.packing import OUTPUTS, Packing
from seamline.checkpoint.schemes.rules import Rule
from seamline.checkpoint.schemes.tiles import CHANNEL, TENSOR, Tile
from seamline.checkpoint.section import MAX_SIZE, Section
from seamline.kernels.formats import integers

NVFP4_PACKED = nvfp4_encoding("_packed", "_global_scale", divides=True)
MXFP4_PACKED = mxfp4_encoding("_packed")

_PACKED = "pack-quantized"
_FORMATS = (
    *(_PACKED, "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_EMBEDDINGS = ("embed_tokens",)


def compressed_tensors_rules(scheme: Section) -> list[Rule]:
    scheme.require("transform_config", {})
    scheme.require("moe_sparsity_config", {})
    scheme.section("sparsity_config").require("format", "dense")
    config_groups = scheme.section("config_groups")
    by_name, by_class = [], []  # a target that is a name comes before one that is a class
    for name in config_groups.keys:
        group = config_groups.section(name)
        if not group.has("weights"):
            continue
        encodings = _encodings(group, scheme)
        targets = group.texts("targets")
        by_name.append(Rule(targets, encodings))
        if "Embedding" in targets:
            by_class.append(Rule(_EMBEDDINGS, encodings))
        if "Linear" in targets or not targets:
            by_class.append(Rule(None, encodings))
    return by_name + by_class


def _encodings(group: Section, scheme: Section) -> tuple[Encoding, ...]:
    weights = group.section("weights")
    usual_format = "int-quantized" if group.has("input_activations") else _PACKED
    format = (group if group.has("format") else scheme).choice("format", _FORMATS, default=usual_format)
    weights.require("dynamic", False)
    if weights.choice("type", ("int", "float"), default="int") == "float":
        return (_float_encoding(weights),)

    weights.require("num_bits", 2, 3, 4, 5, 6, 8)
    bits = weights.size("num_bits", default=8)
    is_packed = (usual_format if format == "mixed-precision" else format) == _PACKED
    packed, unpacked = _packed_encodings(weights, bits), _unpacked_encodings(weights)
    encodings = packed + unpacked if is_packed else unpacked + packed

    # With "weight", the inputs were only visited in another order. With "group", they are grouped in that order.
    weights.require("actorder", False, True, "weight", "static", "group", "dynamic")
    reordered = [replace(encoding, group_index="_g_idx", reorders=True) for encoding in encodings]
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        return tuple(reordered)
    return (*encodings, *reordered)


def _float_encoding(weights: Section) -> Encoding:
    weights.require("num_bits", 8, 4)
    weights.require("symmetric", True)
    weights.require("actorder", False, "weight", "static")
    if weights.size("num_bits", default=8) == 8:
        return fp8_encoding(_tile(weights))
    weights.require("group_size", 16, 32)
    return NVFP4_PACKED if weights.size("group_size") == 16 else MXFP4_PACKED


def _packed_encodings(weights: Section, bits: int) -> list[Encoding]:
    """Signed numbers are packed with half of their range added. Early releases left the zero points unpacked."""
    codes = Part(("_packed",), ("I32",), packing=Packing(bits))
    return _with_zero_points(weights, bits, codes, {"I32": Packing(bits, axis=OUTPUTS), "I8": _signed_bytes(bits)})


def _unpacked_encodings(weights: Section) -> list[Encoding]:
    """Each code takes a byte, however few bits it needs."""
    codes = Part(("",), ("I8",), packing=_signed_bytes(8))
    return _with_zero_points(weights, 8, codes, {"I8": _signed_bytes(8)})


def _with_zero_points(weights: Section, bits: int, codes: Part, packings: dict[str, Packing]) -> list[Encoding]:
    """`packings` are the ways in which zero points may be stored, by type. Early releases stored symmetric ones too."""
    tile = _tile(weights)
    symmetric = Encoding(
        integers(f"int{bits}", bits), codes, (Part(("_scale",), FLOAT_DTYPES, tile, follows_model=True),)
    )
    asymmetric = [
        replace(symmetric, zero_points=Part(("_zero_point",), (dtype,), tile, packing))
        for dtype, packing in packings.items()
    ]
    return [symmetric, *asymmetric] if weights.flag("symmetric", default=True) else asymmetric


def _signed_bytes(bits: int) -> Packing:
    """Numbers of so many bits, each in an int8."""
    return Packing(8, word_bits=8, offset=1 << (bits - 1))


def _tile(weights: Section) -> Tile:
    group_size = weights.size("group_size", default=0, minimum=-1, maximum=MAX_SIZE)
    usual_strategy = {0: "tensor", -1: "channel"}.get(group_size, "group")
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), default=usual_strategy)
    if strategy == "block":
        return block_tile(weights, "block_structure")
    if strategy == "group":
        return Tile(1, weights.size("group_size"))
    return TENSOR if strategy == "tensor" else CHANNEL
