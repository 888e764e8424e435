"""Checkpoints name and pack the same tensors in many ways. Blocks know one: Llama's names, and a tensor for each
projection of each expert. A spelling presents any checkpoint that way, without copying it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from seamline.checkpoint.contents import MISMATCH
from seamline.checkpoint.header import Stored
from seamline.checkpoint.scales import paired
from seamline.errors import CheckpointError

MOST_STACKED = 1 << 18  # matrices in all of a checkpoint's stacks of experts, where a trillion parameters make 70,000

_RENAMES = (
    (r"^language_model\.(?=lm_head\.)", ""),
    (r"^(model\.language_model|language_model(\.model)?|backbone)\.", "model."),
    (r"^model\.(?=(mtp|visual)\.)", ""),
    (r"^model\.(word_embeddings|embeddings)\.", "model.embed_tokens."),
    (r"\.(attention|linear_attn)\.", ".self_attn."),
    (r"\.forget_gate\.", "."),
    (r"\.(block_sparse_moe|moe)\.", ".mlp."),
    (r"\.(share_expert|mlp\.shared_expert)\.", ".mlp.shared_experts."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.mlp\.(gate\.|experts\.)?(e_score_correction|expert|router)_bias$", ".mlp.gate.e_score_correction_bias"),
)
_UNUSED = re.compile(
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|^(model\.)?(vision_\w+|audio_\w+|vit_\w+|multi_modal_projector|mm_projector|patch_merge_mlp)\."
)
OPTIONAL = ("mtp.", "visual.")  # a draft head and a vision tower, which a run may leave unread
_STACK = re.compile(r"(.*?)(?:\.experts)?\.((?:gate|up|gate_up|down)_proj)(?:\.weight)?")


@dataclass(frozen=True)
class View:
    """Some runs of rows of a stored tensor, or of its transpose."""

    stored_name: str
    stored: Stored
    transposed: bool = False
    runs: tuple[range, ...] | None = None  # all rows
    scales: "View | None" = None  # of all the stored tensor, if it is FP8

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape[:: -1 if self.transposed else 1]
        return shape if self.runs is None else (sum(map(len, self.runs)), *shape[1:])


@dataclass(frozen=True)
class Fused:
    """A module whose rows are those of several, in these proportions, dealt in so many `turns`."""

    name: str
    parts: Mapping[str, int]
    turns: int = 1

    def split(self, name: str, view: View) -> Iterator[tuple[str, View]]:
        start, found, end = name.rpartition(f".{self.name}.")
        if not found or end not in ("weight", "bias") or not view.shape:
            yield name, view
            return
        rows, total = view.shape[0], sum(self.parts.values())
        if rows < self.turns or any(rows * share % (total * self.turns) for share in self.parts.values()):
            raise CheckpointError(
                f"{view.stored_name} has {rows} rows, which the config cannot divide into {', '.join(self.parts)}. "
                f"{MISMATCH}"
            )
        turn = rows // self.turns
        edges = [0, *(turn * edge // total for edge in accumulate(self.parts.values()))]
        for part, first, stop in zip(self.parts, edges, edges[1:], strict=False):
            runs = tuple(range(each + first, each + stop) for each in range(0, rows, turn))
            yield f"{start}.{part}.{end}", replace(view, runs=runs)


@dataclass(frozen=True)
class WeightNameMap:
    """What a family adds to the spellings that several share."""

    renames: Sequence[tuple[str, str]] = ()  # patterns and replacements, applied in order after the shared ones
    fused: Sequence[Fused] = ()
    padded: Mapping[str, int] = field(default_factory=dict)  # vectors, by their name's end, and how much of each counts
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # for a tensor that may be missing, the one to read then

    def views(self, tensors: Mapping[str, Stored]) -> dict[str, View]:
        named = []
        for stored_name, scales in paired(tensors).items():
            name = self.renamed(stored_name)
            if not _UNUSED.search(name):
                view = View(stored_name, tensors[stored_name], scales=View(scales, tensors[scales]) if scales else None)
                named.append((name, self._unpadded(name, view)))
        named = list(_unstacked(named))
        for fused in (Fused("gate_up_proj", {"gate_proj": 1, "up_proj": 1}), *self.fused):
            named = [part for name, view in named for part in fused.split(name, view)]
        views: dict[str, View] = {}
        for name, view in named:
            if views.setdefault(name, view) is not view:
                raise CheckpointError(
                    f"The checkpoint holds one tensor twice, as {views[name].stored_name} and {view.stored_name}. "
                    "Remove one of them."
                )
        return {name: views[other] for name, other in self.stand_ins.items() if other in views} | views

    def renamed(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], str]]:
        return [(re.compile(pattern), replacement) for pattern, replacement in (*_RENAMES, *self.renames)]

    def _unpadded(self, name: str, view: View) -> View:
        size = self.padded.get(name.rpartition(".")[2])
        return replace(view, runs=(range(size),)) if size and len(view.shape) == 1 and view.shape[0] > size else view


def _unstacked(named: list[tuple[str, View]]) -> Iterator[tuple[str, View]]:
    stacks = {}
    for name, view in named:
        if len(view.shape) == 3 and view.shape[0] and (match := _STACK.fullmatch(name)):
            stacks[match[1], match[2]] = view
        else:
            yield name, view
    if (count := sum(view.shape[0] for view in stacks.values())) > MOST_STACKED:
        raise CheckpointError(
            f"The checkpoint stacks {count:,} matrices, and the limit is {MOST_STACKED:,}. {MISMATCH}"
        )
    for (owner, projection), view in stacks.items():
        # With inputs first, gate and up are [hidden, 2 * width] and down [width, hidden]. No plain pair looks so.
        both, down = (stacks.get((owner, each)) for each in ("gate_up_proj", "down_proj"))
        transposed = bool(both and down and both.shape[1:] == (down.shape[2], 2 * down.shape[1]))
        for expert in range(view.shape[0]):
            scales = view.scales
            if scales and scales.shape[:1] == view.shape[:1]:
                scales = View(scales.stored_name, _member(scales.stored, expert))
            own = View(view.stored_name, _member(view.stored, expert), transposed, scales=scales)
            yield f"{owner}.experts.{expert}.{projection}.weight", own


def _member(stack: Stored, index: int) -> Stored:
    size = stack.size_bytes // stack.shape[0]
    return Stored(stack.file, stack.dtype, stack.shape[1:], stack.offset_bytes + index * size, size)
