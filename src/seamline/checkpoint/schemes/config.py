"""What a `quantization_config` says of FP8 weights: which modules have them, and how many share a scale."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from seamline.checkpoint.files import brief
from seamline.checkpoint.patterns import Pattern
from seamline.checkpoint.schemes.tiles import BLOCK, CHANNEL, MICRO, TENSOR, Tile
from seamline.checkpoint.section import Section
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.formats import Format, fp8

_TILE_BY_METHOD = {"fp8": TENSOR, "mxfp8": MICRO, "fbgemm_fp8": CHANNEL}
_TILE_BY_MODELOPT_ALGORITHM = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL, "FP8_PB_WO": BLOCK, "MXFP8": MICRO}
_SKIP_LIST_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_BLOCK_AS_TEXT = re.compile(r"([1-9]\d{0,8})x([1-9]\d{0,8})")  # as in "128x128"


class ModuleList:
    """A config's list of modules: whole names, their starts or ends, globs, and patterns after "re:"."""

    def __init__(self, entries: Iterable[str], name_map: WeightNameMap) -> None:
        self._names: set[str] = set()
        self._patterns: list[Pattern] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._add_pattern(entry.removeprefix("re:"))
            elif "*" in entry:
                literals = name_map.rename(entry).replace(".*", "*").split("*")
                self._add_pattern(".*".join(map(re.escape, literals)) + r"(\.|$)")
            else:
                # Renames match a module by the dot that follows it.
                self._names.add(name_map.rename(f"{entry}.").removesuffix("."))

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        for count in range(1, len(words) + 1):
            start = ".".join(words[:count])
            end = ".".join(words[-count:])
            if start in self._names or end in self._names:
                return True
        return any(pattern.matches_start(module) for pattern in self._patterns)

    def _add_pattern(self, pattern: str) -> None:
        """A malformed one is passed over: these lists only serve to estimate memory."""
        with suppress(CheckpointError):
            self._patterns.append(Pattern(pattern, "The quantization_config's module"))


class QuantGroup(NamedTuple):
    """Modules that are quantised alike."""

    targets: ModuleList | None  # None is every projection
    tile: Tile

    def format(self, transposed: bool = False) -> Format:
        return fp8(self.tile.rows if transposed else self.tile.columns)


@dataclass(frozen=True, eq=False)
class Scheme:
    groups: tuple[QuantGroup, ...]
    skipped: ModuleList

    @classmethod
    def parse(cls, scheme: Section, name_map: WeightNameMap | None = None) -> Scheme:
        """Raises CheckpointError, which names the setting, for any other scheme."""
        name_map = name_map or WeightNameMap()
        method = scheme.text("quant_method", default="modelopt" if scheme.has("quant_algo") else None).lower()
        scheme.require("fmt", "e4m3", "float8_e4m3fn")
        scheme.require("expert_dtype", "fp8")
        scheme.require("moe_quant_algo", *_TILE_BY_MODELOPT_ALGORITHM)
        skipped_names: list[str] = []
        for key in _SKIP_LIST_KEYS:
            skipped_names.extend(scheme.texts(key))
        skipped = ModuleList(skipped_names, name_map)

        if method == "compressed-tensors":
            return cls(_compressed_tensors_groups(scheme, name_map), skipped)
        if method.startswith("modelopt"):
            tile = _TILE_BY_MODELOPT_ALGORITHM[scheme.choice("quant_algo", _TILE_BY_MODELOPT_ALGORITHM)]
        elif method not in _TILE_BY_METHOD:
            raise CheckpointError("Use an FP8 or MXFP8 checkpoint.")
        elif scheme.has("weight_block_size"):
            tile = _block_tile(scheme, "weight_block_size")
        else:
            tile = _TILE_BY_METHOD[method]
        return cls((QuantGroup(None, tile),), skipped)

    @property
    def has_integers(self) -> bool:
        return any(group.format().is_integer for group in self.groups)

    def format(self, weight: str, transposed: bool = False) -> Format | None:
        """What to expect of a projection's weight, before the files are there to tell. None is plain floats."""
        module = weight.removesuffix(".weight")
        if module in self.skipped:
            return None
        for group in self.groups:
            if group.targets is None or module in group.targets:
                return group.format(transposed)
        return None


def _compressed_tensors_groups(scheme: Section, name_map: WeightNameMap) -> tuple[QuantGroup, ...]:
    scheme.require("transform_config", {})
    scheme.section("sparsity_config").require("format", "dense")
    config_groups = scheme.section("config_groups")
    groups = []
    for name in config_groups.keys:
        group = config_groups.section(name)
        if not group.has("weights"):
            continue
        names = group.texts("targets")
        targets = ModuleList(names, name_map) if names and "Linear" not in names else None
        groups.append(QuantGroup(targets, _compressed_tensors_tile(group.section("weights"))))
    return tuple(groups)


def _compressed_tensors_tile(weights: Section) -> Tile:
    weights.with_defaults(type="int").require("type", "float")
    weights.require("num_bits", 8)
    weights.require("symmetric", True)
    default_strategy = "group" if weights.has("group_size") else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), default=default_strategy)
    if strategy == "block":
        return _block_tile(weights, "block_structure")
    if strategy == "group":
        return Tile(1, weights.size("group_size"))
    return TENSOR if strategy == "tensor" else CHANNEL


def _block_tile(section: Section, key: str) -> Tile:
    as_text = _BLOCK_AS_TEXT.fullmatch(section.text(key)) if section.is_text(key) else None
    if as_text:
        return Tile(int(as_text[1]), int(as_text[2]))
    sides = section.sizes(key)
    if len(sides) != 2 or 0 in sides:
        raise CheckpointError(f"Its {key} is {brief(sides)}, not two sizes such as [128, 128]. Correct it.")
    return Tile(*sides)
