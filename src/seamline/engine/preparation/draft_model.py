"""The draft model that the flags ask for: finding it, checking its files, and counting its memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seamline.advice.budget import RankMemory
from seamline.blocks.decoder import Decoder, Draft
from seamline.checkpoint.config import Config
from seamline.checkpoint.tensors import Tensors
from seamline.engine.preparation.memory import precision_to_count, rank_memory, tensor_shapes
from seamline.engine.settings import Settings
from seamline.errors import CheckpointError
from seamline.loading.counting import CountingLoader
from seamline.models.drafts import EAGLE3_SPELLING, eagle3
from seamline.models.registry import describe
from seamline.planning.plan import Plan

MOST_PADDING = 1024  # by which the vocabularies of two models with one tokenizer may differ


@dataclass(frozen=True)
class PlannedDraft:
    config: Config
    draft: Draft
    plan: Plan


@dataclass(frozen=True)
class DraftModel:
    """What a scheduler knows of a draft model."""

    target_vocabulary: int
    scans: bool = False
    taps: tuple[int, ...] = ()  # of the target. If any, the row at a position has these, and the next position's token
    own_tap: int = 0  # which stands in for them after the first drafted token
    input_embed_bytes: int = 0  # of a row. The target's taps lie at its start, and its own tap at its end
    target_ids: Sequence[int] | None = None  # of a reduced vocabulary


def plan_draft(settings: Settings, config: Config, target: Decoder, folder: Path | None) -> PlannedDraft | None:
    """It runs on the target's ranks and layout."""
    if folder:
        config = Config.read(folder, remedy=f"Correct the config of the draft {folder}.")
        if settings.load_format != "dummy" and config.unloadable:
            raise CheckpointError(f"In the draft {folder}: {config.unloadable}")
    match settings.speculative_algorithm:
        case "NEXTN" if target.next_n:
            draft = target.next_n()
        case "NEXTN":
            raise CheckpointError(f"{config.architecture} has no draft layer. Use EAGLE3, STANDALONE or NGRAM.")
        case "EAGLE3":
            names = Tensors.open(folder, EAGLE3_SPELLING).names if folder and settings.load_format != "dummy" else ()
            draft = eagle3(config, target, own_embedding="model.embed_tokens.weight" in names)
        case "STANDALONE":
            draft = Draft(describe(config))
            if abs(draft.decoder.vocabulary - target.vocabulary) > MOST_PADDING:
                raise CheckpointError(
                    f"The draft has {draft.decoder.vocabulary} tokens and the model {target.vocabulary}. "
                    "Use a draft with the model's tokenizer."
                )
        case _:
            return None
    return PlannedDraft(config, draft, draft.decoder.plan(replace(settings.layout, pp_layers=()), settings.numerics))


def draft_memory(settings: Settings, planned: PlannedDraft, rank: int) -> RankMemory:
    own, lender = _surveys(settings, planned)
    return rank_memory(own, planned.draft.decoder, planned.plan, rank, lender)


def open_draft(settings: Settings, planned: PlannedDraft, folder: Path, target: Decoder) -> DraftModel:
    """Check its files, and say what the scheduler needs to know."""
    draft, ids = planned.draft, None
    if settings.load_format != "dummy":
        tensors = Tensors.open(folder, draft.decoder.name_map, planned.config)
        own, lender = _surveys(settings, planned)
        needed = tensor_shapes(own, draft.decoder, lender)
        in_layer = needed.keys() - {f"{draft.decoder.embedding.table.at}.weight"}
        if settings.speculative_algorithm == "NEXTN" and in_layer.isdisjoint(tensors.names):
            raise CheckpointError(f"{folder} holds no draft layer. Use EAGLE3, STANDALONE or NGRAM.")
        # A tensor too many may only lower the acceptance, and the target has checked those in its own folder.
        tensors.verify(needed, lambda name: True)
        if settings.speculative_algorithm == "EAGLE3":
            ids = _target_ids(tensors, draft.decoder.head.table.vocabulary, target.vocabulary)
    return DraftModel(target.vocabulary, draft.decoder.scans, draft.taps, draft.own_tap, 4 * draft.given, ids)


def _target_ids(tensors: Tensors, reduced: int, vocabulary: int) -> list[int] | None:
    """`d2t` holds how far each of the draft's ids lies below the target's."""
    if reduced == vocabulary and "d2t" not in tensors.names:
        return None
    ids = [token + offset for token, offset in enumerate(tensors.integers("d2t"))]
    if len(ids) != reduced or not all(0 <= token < vocabulary for token in ids):
        raise CheckpointError(
            f"The draft's d2t does not take its {reduced} tokens to the model's {vocabulary}. Use a draft made for it."
        )
    return ids


def _surveys(settings: Settings, planned: PlannedDraft) -> tuple[CountingLoader, CountingLoader]:
    """One for the draft's own weights. What it borrows from the model goes to another, and is not counted."""
    precision = precision_to_count(settings, planned.config, planned.draft.decoder)
    return CountingLoader(precision, names=True, keeps_rings=False), CountingLoader(precision)
