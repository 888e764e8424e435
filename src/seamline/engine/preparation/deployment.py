"""All that happens before a rank starts: find the model, plan it, prove the plan, check the files, size the caches."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import COMPANIONS, DESCRIPTION
from seamline.checkpoint.index import stamp_weights
from seamline.checkpoint.stamps import Stamps
from seamline.checkpoint.tensors import Tensors
from seamline.engine.preparation.adapters import open_adapters
from seamline.engine.preparation.devices import choose_devices
from seamline.engine.preparation.draft_and_adapter_memory import memory_with_companions, rolls_back
from seamline.engine.preparation.draft_model import (
    DraftModel,
    PlannedDraft,
    open_draft,
    plan_draft,
)
from seamline.engine.preparation.idle_flags import idle_flags
from seamline.engine.preparation.memory import CacheConfig, precision_of, size_caches, tensor_shapes, with_dtypes
from seamline.engine.preparation.model_files import find_draft, find_model, find_tokenizer
from seamline.engine.settings import Settings
from seamline.errors import CheckpointError
from seamline.loading.counting import CountingLoader
from seamline.models.registry import describe
from seamline.planning.checker import check
from seamline.planning.declarations import Collective
from seamline.planning.plan import Fetch, Plan
from seamline.transport.interface import Topology

LEAST_MESSAGE_BYTES = 1 << 24


@dataclass(frozen=True)
class RankConfig:
    """What a rank is told. It is plain data, from which the rank derives the same plan again."""

    settings: Settings  # with its dtypes, device and kernels resolved
    folder: str
    sizes: CacheConfig
    topology: Topology
    arithmetic: str  # the same on all hosts
    draft_folder: str | None = None  # if it is not the target's
    spare_slots: bool = False  # whether each request has a second slot of state, in which a recurrence tries a draft
    device_index: int | None = None  # for ranks in the caller's process. Others take the device of their seat.
    adapter_folders: tuple[str, ...] = ()
    stamps: Stamps = field(default_factory=Stamps)  # of the files of the model, the draft and the adapters


@dataclass(frozen=True)
class Deployment:
    folder: Path
    tokenizer_folder: Path
    config: Config
    decoder: Decoder
    plan: Plan
    notes: list[str]
    job: RankConfig
    arithmetics: list[str]  # those that this host can do, the fastest first
    draft: PlannedDraft | None = None
    draft_model: DraftModel | None = None


def prepare(settings: Settings, progress: Callable[[int, int], None] | None = None) -> Deployment:
    """Whatever the config alone can refuse is refused before any weight is downloaded."""
    tokenizer_folder = find_tokenizer(settings)
    folder = find_model(settings, progress, before_weights=lambda folder: _planned(settings, folder, Stamps()))
    stamps = Stamps()
    with stamps.checked():
        deployment = _planned(settings, folder, stamps)
        if tokenizer_folder:
            deployment = replace(deployment, tokenizer_folder=tokenizer_folder)
        return _with_checked_tensors(deployment)


def _planned(settings: Settings, folder: Path, stamps: Stamps) -> Deployment:
    """All that can be done without the model's weights. Each file is added to `stamps` before it is read."""
    real = settings.load_format != "dummy"
    _stamp(folder, (*DESCRIPTION, *COMPANIONS), real, stamps)
    config = Config.read(folder, settings.json_model_override_args)
    decoder = describe(config)
    if real and config.unloadable:
        raise CheckpointError(config.unloadable)
    settings = with_dtypes(settings, config)
    plan = decoder.plan(settings.layout, settings.numerics)
    draft_folder = find_draft(settings)
    if draft_folder:
        _stamp(draft_folder, DESCRIPTION, real, stamps)
    draft = plan_draft(settings, config, decoder, draft_folder)
    plans = [plan, draft.plan] if draft else [plan]
    for each in plans:
        check(each)
    notes = idle_flags(settings, config, decoder)
    if draft and draft.draft.taps and draft.draft.decoder.scans and not settings.disable_radix_cache:
        # It has no snapshots, so it would have to read a cached prefix again, whose hidden states are gone.
        settings = replace(settings, disable_radix_cache=True)
        notes = [*notes, "No cached prefix is reused, since the draft layer is recurrent."]
    adapters = open_adapters(settings, config, decoder, stamps)
    memory = memory_with_companions(settings, config, decoder, draft, adapters)
    placed = choose_devices(settings)
    settings = placed.settings
    sizes = size_caches(settings, decoder, memory, *placed.free_bytes)
    job = RankConfig(
        settings,
        str(folder),
        sizes,
        _topology(plans, sizes, max(rank.weight_bytes for rank in memory)),
        placed.arithmetics[0],
        draft_folder=str(draft_folder) if draft_folder else None,
        spare_slots=rolls_back(settings, decoder, draft),
        device_index=placed.device_index,
        adapter_folders=tuple(str(adapter.folder) for adapter in adapters),
        stamps=stamps,
    )
    return Deployment(folder, folder, config, decoder, plan, notes, job, placed.arithmetics, draft)


def _stamp(folder: Path, names: Sequence[str], weights: bool, stamps: Stamps) -> None:
    stamps.add(folder, names)
    if weights:
        stamp_weights(folder, stamps)


def _with_checked_tensors(deployment: Deployment) -> Deployment:
    config, decoder, job = deployment.config, deployment.decoder, deployment.job
    if job.settings.load_format != "dummy":
        needed = tensor_shapes(CountingLoader(precision_of(job.settings, config), names=True), decoder)
        tensors = Tensors.open(deployment.folder, decoder.name_map, config)
        tensors.verify(needed, _spare_tensors(config, decoder))
    if not deployment.draft:
        return deployment
    draft_folder = Path(job.draft_folder or job.folder)
    return replace(deployment, draft_model=open_draft(job.settings, deployment.draft, draft_folder, decoder))


def _spare_tensors(config: Config, decoder: Decoder) -> Callable[[str], bool]:
    """What a checkpoint may hold unused: draft layers, layers that an override cut off, and a tied head's copy."""
    keys = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
    drafts = max(config.size(key, default=0, least=0) for key in keys)
    unused = range(decoder.layers, max(decoder.layers, config.stored_layers) + drafts)

    def spare(name: str) -> bool:
        if layer := re.match(r"model\.layers\.(\d{1,9})\.", name):
            return int(layer[1]) in unused
        return decoder.tied and name == "lm_head.weight"

    return spare


def _topology(plans: Sequence[Plan], sizes: CacheConfig, weight_bytes: int) -> Topology:
    layout = plans[0].layout
    size, groups, largest = layout.tp_size, set(), LEAST_MESSAGE_BYTES
    seen = set()
    for plan, batch in product(plans, layout.batches):
        for part, stage, step in plan.steps_by_part(batch):
            for exchange in stage.exchanges(step):
                # A dispatch may send a row to every member, and a fetch sends at most all of a rank's weights.
                copies = exchange.group.size if exchange.collective is Collective.ALL_TO_ALL else 1
                rows = sizes.rows * layout.attn_dp_size * copies
                largest = max(largest, 2 * weight_bytes if isinstance(step, Fetch) else rows * exchange.wire.bytes)
                seen.add(((part, part + 1) if exchange.collective is Collective.SEND else (part,), exchange.group))
    for parts, group in seen:
        groups |= {tuple(part * size + member for part in parts for member in group.of(rank)) for rank in range(size)}
    return Topology(layout.replica_ranks, tuple(sorted(groups)), largest)
