"""`--auto-layout`: the cost model's best layout for this machine, once a draft and adapters have their memory."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from seamline.advice.budget import RankMemory
from seamline.advice.command_line import plan_flags
from seamline.advice.search import Search
from seamline.advice.serving import Estimate
from seamline.engine.preparation.adapters import open_adapters
from seamline.engine.preparation.advising import SearchSpec, search_spec
from seamline.engine.preparation.draft_and_adapter_memory import memory_with_companions
from seamline.engine.preparation.draft_model import plan_draft
from seamline.engine.preparation.memory import memory_per_rank, with_dtypes
from seamline.engine.preparation.model_files import find_draft
from seamline.engine.settings import Settings

logger = logging.getLogger("seamline")


def auto_settings(model: str | os.PathLike[str], **flags: Any) -> Settings:
    """As `Settings.from_flags`, with the layout that `seamline advise --hardware local` puts first."""
    spec = search_spec(model, flags, "local", {})
    settings, ranked = spec.settings, Search(spec.question).ranked(spec.rank_counts)
    best = _best_in_company(spec, ranked) if settings.speculative_algorithm or settings.lora_paths else ranked[0]
    logger.warning("--auto-layout chose %s.", " ".join(plan_flags(best.layout, settings.numerics)) or "one rank")
    if settings.device not in ("auto", "cpu"):
        logger.warning("It measured the CPU. For %s, ask `seamline advise` with a --hardware.", settings.device)
    return replace(settings, layout=best.layout)


def _best_in_company(spec: SearchSpec, ranked: Sequence[Estimate]) -> Estimate:
    """Costs each layout again, on the memory that its companions leave.

    If none fits then, it is the one that needs least. The engine's own check asks for less cache, and decides.
    """
    question, added_bytes, best = spec.question, _companion_bytes(spec), None
    needs = {}
    for estimate in ranked:
        if best and best.tokens_per_second >= estimate.tokens_per_second:  # less memory makes none of the rest faster
            break
        layout, added = estimate.layout, added_bytes(estimate)
        needs[added + layout.dp_size * sum(estimate.capacity.bytes_per_rank)] = estimate
        if (left_gb := question.hardware.memory_gb - added / 1e9) > 0:
            search = Search(replace(question, hardware=replace(question.hardware, memory_gb=left_gb)))
            again = search.candidate(layout).estimate(question.workload)
            if again and (not best or again.tokens_per_second > best.tokens_per_second):
                best = again
    return best or needs[min(needs)]


def _companion_bytes(spec: SearchSpec) -> Callable[[Estimate], int]:
    """Over all ranks, with the requests that an estimate has running."""
    config, decoder = spec.config, spec.question.shard_sizes.decoder
    base, tokens = with_dtypes(spec.settings, config), spec.question.workload.cached_tokens
    draft_folder, adapters = find_draft(base), open_adapters(base, config, decoder)

    def added_bytes(estimate: Estimate) -> int:
        def total(ranks: list[RankMemory]) -> int:
            held = sum(ranks[1:], ranks[0])
            request = tokens * held.cache_bytes_per_token + held.state_bytes_per_request
            return estimate.layout.dp_size * (held.weight_bytes + estimate.capacity.group_running * request)

        settings = replace(base, layout=estimate.layout)
        draft = plan_draft(settings, config, decoder, draft_folder)
        together = memory_with_companions(settings, config, decoder, draft, adapters)
        return total(together) - total(memory_per_rank(settings, config, decoder))

    return added_bytes
