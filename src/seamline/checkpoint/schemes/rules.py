"""Which modules a config gives which encoding."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from seamline.checkpoint.patterns import Pattern
from seamline.checkpoint.schemes.encoding import Encoding
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError

ROUTED_EXPERTS = (r"re:.*\.experts\.",)
LM_HEAD = ("lm_head",)


class Rule(NamedTuple):
    """A module follows the first rule that names it."""

    targets: tuple[str, ...] | None  # entries of a `ModuleList`. None is every projection of the layers
    encodings: tuple[Encoding, ...]  # the usual one, and others that tools write for it. Empty for floats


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
        """A malformed one is passed over: the files show which modules are quantised, and are checked themselves."""
        with suppress(CheckpointError):
            self._patterns.append(Pattern(pattern, "The quantization_config's module"))
