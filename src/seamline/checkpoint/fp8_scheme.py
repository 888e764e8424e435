"""What a `quantization_config` says of FP8 weights: which modules have them, and how many share a scale."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from seamline.checkpoint.files import brief
from seamline.checkpoint.patterns import Pattern
from seamline.checkpoint.section import Section
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError

WHOLE = 0  # as a tile's side. Every number divides it


class Tile(NamedTuple):
    """The weights that share one scale."""

    rows: int
    columns: int


TENSOR, CHANNEL, BLOCK, MICRO = Tile(WHOLE, WHOLE), Tile(1, WHOLE), Tile(128, 128), Tile(1, 32)

_BY_METHOD = {"fp8": TENSOR, "mxfp8": MICRO, "fbgemm_fp8": CHANNEL}
_BY_MODELOPT_ALGORITHM = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL, "FP8_PB_WO": BLOCK, "MXFP8": MICRO}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class Modules:
    """A config's list of modules: whole names, their starts or ends, globs, and patterns after "re:"."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[Pattern] = []
        renamed = WeightNameMap().renamed
        for entry in entries:
            if entry.startswith("re:"):
                self._add_pattern(entry[3:])
            elif "*" in entry:
                self._add_pattern(".*".join(map(re.escape, renamed(entry).replace(".*", "*").split("*"))) + r"(\.|$)")
            else:
                self._names.add(renamed(f"{entry}.")[:-1])

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        starts, ends = accumulate(words, "{}.{}".format), accumulate(words[::-1], "{1}.{0}".format)
        return not self._names.isdisjoint([*starts, *ends]) or any(each.starts(module) for each in self._patterns)

    def _add_pattern(self, pattern: str) -> None:
        """A malformed one is passed over: these lists only serve to estimate memory."""
        with suppress(CheckpointError):
            self._patterns.append(Pattern(pattern, "The quantization_config's module"))


@dataclass(frozen=True, eq=False)
class Fp8Scheme:
    groups: tuple[tuple[Modules | None, Tile], ...]  # None is every projection
    skipped: Modules

    @classmethod
    def parse(cls, scheme: Section) -> Fp8Scheme:
        """Raises CheckpointError, which names the setting, for any other scheme."""
        method = scheme.text("quant_method", default="modelopt" if scheme.has("quant_algo") else None).lower()
        scheme.require("fmt", "e4m3", "float8_e4m3fn")
        scheme.require("expert_dtype", "fp8")
        scheme.require("moe_quant_algo", *_BY_MODELOPT_ALGORITHM)
        skipped = Modules(name for key in _SKIP_LISTS for name in scheme.texts(key))
        if method == "compressed-tensors":
            return cls(tuple(_compressed_groups(scheme)), skipped)
        if method.startswith("modelopt"):
            tile = _BY_MODELOPT_ALGORITHM[scheme.choice("quant_algo", _BY_MODELOPT_ALGORITHM)]
        elif method in _BY_METHOD:
            tile = _tile(scheme, "weight_block_size") if scheme.has("weight_block_size") else _BY_METHOD[method]
        else:
            raise CheckpointError("Use an FP8 or MXFP8 checkpoint.")
        return cls(((None, tile),), skipped)

    def tile(self, weight: str) -> Tile | None:
        """What to expect of a projection's weight, before the files are there to tell. None is plain floats."""
        module = weight.removesuffix(".weight")
        if module in self.skipped:
            return None
        return next((tile for modules, tile in self.groups if modules is None or module in modules), None)


def _compressed_groups(scheme: Section) -> Iterable[tuple[Modules | None, Tile]]:
    scheme.require("transform_config", {})
    scheme.section("sparsity_config").require("format", "dense")
    groups = scheme.section("config_groups")
    for group in map(groups.section, groups.keys):
        if not group.has("weights"):
            continue
        weights, targets = group.section("weights"), group.texts("targets")
        weights.with_defaults(type="int").require("type", "float")
        weights.require("num_bits", 8)
        weights.require("symmetric", True)
        usual = "group" if weights.has("group_size") else "tensor"
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), default=usual)
        if strategy == "block":
            tile = _tile(weights, "block_structure")
        elif strategy == "group":
            tile = Tile(1, weights.size("group_size"))
        else:
            tile = TENSOR if strategy == "tensor" else CHANNEL
        yield (None if "Linear" in targets or not targets else Modules(targets)), tile


def _tile(section: Section, key: str) -> Tile:
    if section.is_text(key) and (older := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", section.text(key))):
        return Tile(int(older[1]), int(older[2]))
    sides = section.sizes(key)
    if len(sides) != 2 or not all(sides):
        raise CheckpointError(f"Its {key} is {brief(sides)}, not two sizes such as [128, 128]. Correct it.")
    return Tile(*sides)
