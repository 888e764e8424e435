"""A LoRA adapter as PEFT saves it, presented as two factors for each weight that blocks know."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from seamline.checkpoint.adapter_config import MERGE, AdapterConfig
from seamline.checkpoint.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from seamline.checkpoint.header import FLOAT_BYTES, Stored, read_header
from seamline.checkpoint.tensors import Piece, Tensors
from seamline.checkpoint.weight_names import MOST_STACKED, View, WeightNameMap
from seamline.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]

WRONG_BASE = "Check that the adapter was trained on this model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+?)((?:\.base_layer)*)\.lora_([AB])(?:\.default)?\.weight")


@dataclass(frozen=True)
class Pair:
    """The factors of one module, or of one of a stack's experts, whose ranks lie in a run in A and interleaved in B."""

    module: str
    a: str
    b: str
    rank: int
    scale: float
    expert: int
    experts: int
    swapped: bool  # A is on the side of the outputs


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to a piece of a weight: `lora_b @ lora_a`."""

    pair: Pair  # the parts of a fused module share it, and so their `lora_a`
    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # float32 [outputs, rank], times the scale


class Adapter:
    """Opening one reads only its config and its header, and checks them against the `shapes` of a model's matrices."""

    def __init__(self, folder: Path, name_map: WeightNameMap | None, shapes: Shapes) -> None:
        self.folder = folder
        self.config = AdapterConfig(folder)
        self._stored = read_header(folder / ADAPTER_WEIGHTS)
        tensors = Tensors(folder, {name: View(name, stored) for name, stored in self._stored.items()})
        # All of a stack's experts are cut from the same few tensors.
        self._whole = lru_cache(8)(lambda name: tensors.read(Piece.whole(name, *self._stored[name].shape)))
        self._weights = self._fit(name_map or WeightNameMap(), shapes)

    def places(self, pieces: Iterable[Piece]) -> dict[Pair, slice]:
        """Where each module's latents lie among those of a matrix that joins these pieces."""
        pairs = dict.fromkeys(self._weights[piece.name][0] for piece in pieces if piece.name in self._weights)
        edges = accumulate((pair.rank for pair in pairs), initial=0)
        return {pair: slice(*place) for pair, place in zip(pairs, pairwise(edges), strict=True)}

    def read(self, piece: Piece) -> Factors | None:
        import torch

        if piece.name not in self._weights:
            return None
        (pair, view), (rows, columns) = self._weights[piece.name], piece.ranges
        a = self._whole(pair.a)[pair.expert * pair.rank :][: pair.rank]
        b = self._whole(pair.b)[:, pair.expert :: pair.experts]
        lora_a, lora_b = (b.T, a.T) if pair.swapped else (a, b)
        lora_b = torch.cat([lora_b[run.start : run.stop] for run in view.runs]) if view.runs else lora_b
        own = lora_b[rows.start : rows.stop].float() * pair.scale
        return Factors(pair, lora_a[:, columns.start : columns.stop], own)

    def _fit(self, name_map: WeightNameMap, shapes: Shapes) -> dict[str, tuple[Pair, View]]:
        """Where the saving version leaves open which way round a stack's factors are, their shapes must tell."""
        pairs, fits, errors = list(islice(self._pairs(), MOST_STACKED + 1)), [], []
        if len(pairs) > MOST_STACKED:
            raise CheckpointError(f"It adapts more than {MOST_STACKED:,} matrices. {WRONG_BASE}")
        ways = [pairs]
        if self.config.may_swap_factors and any(pair.experts > 1 for _, pair in pairs):
            ways.append([(name, replace(pair, swapped=pair.experts > 1)) for name, pair in pairs])
        for way in ways:
            try:
                fits.append(self._spelled(dict(way), name_map, shapes))
            except CheckpointError as error:
                errors.append(error)
        if not fits:
            raise errors[0]
        if len(fits) > 1:
            raise CheckpointError(
                "Its stacked experts are square, and an older PEFT saved it, so their factors fit either way round. "
                f"{MERGE}"
            )
        return fits[0]

    def _spelled(self, pairs: dict[str, Pair], name_map: WeightNameMap, shapes: Shapes) -> dict[str, tuple[Pair, View]]:
        """Each pair goes through the spelling as if it were the weight that it changes."""

        def as_weight(pair: Pair) -> Stored:
            a, b = self._stored[pair.a], self._stored[pair.b]
            return replace(b, shape=(b.shape[0], a.shape[1])[:: -1 if pair.swapped else 1])

        views = name_map.views({name: as_weight(pair) for name, pair in pairs.items()})
        strays = pairs.keys() - {view.stored_name for view in views.values()}
        if strays := strays | {view.stored_name for name, view in views.items() if name not in shapes}:
            raise CheckpointError(
                f"It adapts {pairs[min(strays)].module}, which is not a projection of this model's decoder. "
                f"{WRONG_BASE} If so: {MERGE}"
            )
        for name, view in views.items():
            if view.shape != shapes[name]:
                raise CheckpointError(
                    f"Its factors for {pairs[view.stored_name].module} multiply to {list(view.shape)}, "
                    f"but {name} has shape {list(shapes[name])}. {WRONG_BASE}"
                )
        return {name: (pairs[view.stored_name], view) for name, view in views.items()}

    def _pairs(self) -> Iterator[tuple[str, Pair]]:
        """By the name that the weight would have in a checkpoint with a tensor for each expert."""
        for (module, depth), (a, b) in _by_module(self._stored).items():
            key, each_expert = self._target(module, depth)
            rank, rows, columns = self.config.rank(key), self._stored[a].shape[0], self._stored[b].shape[1]
            experts = rows // rank if each_expert else 1
            if not experts or rows != experts * rank or columns != rows:
                raise CheckpointError(
                    f"Its factors for {key} have ranks {rows} and {columns}, but {ADAPTER_CONFIG} gives {rank}. "
                    "Check that both files belong to the same adapter."
                )
            first = Pair(key, a, b, rank, self.config.scale(key), 0, experts, swapped=False)
            if each_expert and (experts > 1 or not key.endswith(".weight")):
                yield from ((each_expert.replace("*", str(e)), replace(first, expert=e)) for e in range(experts))
            else:
                yield f"{module}.weight", first

    def _target(self, module: str, depth: int) -> tuple[str, str | None]:
        """The name that the config's patterns see, and if it may be a stack, its experts' names with * for a number.

        PEFT wraps a module once for each targeted parameter, the first innermost, and saves only that depth.
        """
        owner, _, leaf = module.rpartition(".")
        if leaf == "experts":
            fused = self.config.targets_parameter(f"{module}.gate_up_proj")
            names = ("down_proj", "gate_up_proj") if fused else ("down_proj", "up_proj", "gate_proj")
            if stacks := [name for name in names if self.config.targets_parameter(f"{module}.{name}")][depth:]:
                return f"{module}.{stacks[0]}", f"{module}.*.{stacks[0]}.weight"
        if self.config.targets_parameter(f"{module}.weight"):
            return f"{module}.weight", f"{owner}.experts.*.{leaf}.weight"
        return module + ".base_layer" * depth, None


def _by_module(tensors: Mapping[str, Stored]) -> dict[tuple[str, int], tuple[str, str]]:
    """The names of A and B, for each module and depth of wrapping."""
    found: dict[tuple[str, int], dict[str, str]] = {}
    for name, stored in sorted(tensors.items()):
        match = _FACTOR.fullmatch(name)
        if not match or len(stored.shape) != 2 or stored.dtype not in FLOAT_BYTES:
            raise CheckpointError(f"It holds {name}, which is not a LoRA factor of a projection. {MERGE}")
        found.setdefault((match[1], match[2].count(".")), {})[match[3]] = name
    for (module, _), names in found.items():
        if len(names) < 2:
            raise CheckpointError(f"It has only one of lora_A and lora_B for {module}. Save or download it again.")
    if not found:
        raise CheckpointError(f"Its {ADAPTER_WEIGHTS} holds no tensors. Save or download it again.")
    return {module: (names["A"], names["B"]) for module, names in found.items()}
