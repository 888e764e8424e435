"""What runs beside the model, a draft and adapters, and the memory that they add to each rank's."""

from collections.abc import Sequence
from dataclasses import replace

from seamline.advice.budget import RankMemory
from seamline.blocks.decoder import Decoder
from seamline.checkpoint.adapter import Adapter
from seamline.checkpoint.config import Config
from seamline.engine.preparation.adapters import adapter_bytes
from seamline.engine.preparation.draft_model import PlannedDraft, draft_memory
from seamline.engine.preparation.memory import memory_per_rank, precision_of
from seamline.engine.settings import Settings


def rolls_back(settings: Settings, decoder: Decoder, draft: PlannedDraft | None) -> bool:
    """Whether each request needs a second slot of state, in which a recurrence tries a draft."""
    return bool(settings.speculative_algorithm) and (decoder.scans or bool(draft and draft.draft.decoder.scans))


def memory_with_companions(
    settings: Settings, config: Config, decoder: Decoder, draft: PlannedDraft | None, adapters: Sequence[Adapter]
) -> list[RankMemory]:
    """For the ranks of one replica."""
    plan, precision, total = decoder.plan(settings.layout, settings.numerics), precision_of(settings, config), []
    slots = 1 + rolls_back(settings, decoder, draft)
    for rank, memory in enumerate(memory_per_rank(settings, config, decoder)):
        memory += RankMemory(adapter_bytes(adapters, decoder, plan, rank, precision), 0, 0)
        if draft:
            memory += draft_memory(settings, draft, rank)
        total.append(replace(memory, state_bytes_per_request=slots * memory.state_bytes_per_request))
    return total


def left_out(settings: Settings) -> list[str]:
    """A note for a command that reads only the model's config, and so knows nothing of its companions."""
    named = ["the draft"] * bool(settings.speculative_algorithm) + ["the adapters"] * bool(settings.lora_paths)
    return [f"These figures leave out {' and '.join(named)}."] if named else []
