"""All that happens before a rank starts: find the model, plan it, prove the plan, size the caches, check the files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import COMPANIONS, DESCRIPTION
from seamline.checkpoint.index import stamp_weights
from seamline.checkpoint.stamps import Stamps
from seamline.engine.preparation.adapters import open_adapters
from seamline.engine.preparation.devices import choose_devices
from seamline.engine.preparation.draft_and_adapter_memory import memory_with_companions, needs_spare_slots
from seamline.engine.preparation.draft_model import DraftModel, PlannedDraft, open_draft, plan_draft
from seamline.engine.preparation.dtypes import with_dtypes
from seamline.engine.preparation.exchange_groups import topology_of
from seamline.engine.preparation.ineffective_flags import ineffective_flags
from seamline.engine.preparation.memory import CacheConfig, size_caches
from seamline.engine.preparation.model_files import find_draft, find_model, find_tokenizer
from seamline.engine.preparation.weight_check import check_weights
from seamline.engine.settings import Settings
from seamline.errors import CheckpointError
from seamline.models.registry import build_decoder
from seamline.planning.checker import check
from seamline.planning.plan import Plan
from seamline.transport.interface import Topology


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
    device_index: int | None = None  # for ranks in the caller's process. The others take their host's devices in order
    adapter_folders: tuple[str, ...] = ()
    stamps: Stamps = field(default_factory=Stamps)  # of the files of the model, the draft and the adapters


@dataclass(frozen=True)
class Deployment:
    """What the engine process knows of the model that it is about to run."""

    folder: Path
    tokenizer_folder: Path  # the model's folder, unless --tokenizer-path names another
    config: Config
    decoder: Decoder
    plan: Plan
    notes: list[str]  # warnings for the user
    rank_config: RankConfig
    arithmetics: list[str]  # those that this host can do, the fastest first
    draft: PlannedDraft | None = None
    draft_model: DraftModel | None = None


def prepare_deployment(settings: Settings, progress: Callable[[int, int], None] | None = None) -> Deployment:
    """Whatever the config alone can refuse is refused before any weight is downloaded.

    `progress` gets the bytes downloaded so far, and their total.
    """
    tokenizer_folder = find_tokenizer(settings)

    def plan_from_config(folder: Path, stamps: Stamps) -> Deployment:
        return _plan_deployment(settings, folder, tokenizer_folder or folder, stamps)

    folder = find_model(settings, progress, before_weights=lambda folder: plan_from_config(folder, Stamps()))
    stamps = Stamps()
    with stamps.checked():
        deployment = plan_from_config(folder, stamps)
        if settings.reads_weights:
            check_weights(folder, deployment.config, deployment.decoder)
        if deployment.draft:
            draft_folder = Path(deployment.rank_config.draft_folder or folder)
            draft_model = open_draft(
                deployment.rank_config.settings, deployment.draft, draft_folder, deployment.decoder
            )
            deployment = replace(deployment, draft_model=draft_model)
        return deployment


def _plan_deployment(settings: Settings, folder: Path, tokenizer_folder: Path, stamps: Stamps) -> Deployment:
    """All that can be done without the model's weights. Each file is added to `stamps` before it is read."""
    _stamp_files(settings, folder, (*DESCRIPTION, *COMPANIONS), stamps)
    config = Config.read(folder, settings.json_model_override_args)
    decoder = build_decoder(config)
    if settings.reads_weights and config.unloadable:
        raise CheckpointError(config.unloadable)
    settings = with_dtypes(settings, config)
    plan = decoder.plan(settings.layout, settings.numerics)

    draft_folder = find_draft(settings)
    if draft_folder:
        _stamp_files(settings, draft_folder, DESCRIPTION, stamps)
    draft = plan_draft(settings, config, decoder, draft_folder)
    plans = [plan, draft.plan] if draft else [plan]
    for each_plan in plans:
        check(each_plan)

    notes = ineffective_flags(settings, config, decoder)
    draft_recurs_on_hidden_states = draft and draft.draft.taps and draft.draft.decoder.is_recurrent
    if draft_recurs_on_hidden_states and not settings.disable_radix_cache:
        # The draft has no snapshots, so it would have to read a cached prefix again, whose hidden states are gone.
        settings = replace(settings, disable_radix_cache=True)
        notes.append("No cached prefix is reused, since the draft layer is recurrent.")
    adapters = open_adapters(settings, config, decoder, stamps)

    devices = choose_devices(settings)
    settings = devices.settings
    # On a CPU the budget reserves nothing for buffers, so the start does not wait for them to be traced.
    memory = memory_with_companions(settings, config, decoder, draft, adapters, count_buffers=not settings.on_cpu)
    sizes = size_caches(settings, decoder, memory, *devices.free_bytes)

    rank_config = RankConfig(
        settings=settings,
        folder=str(folder),
        sizes=sizes,
        topology=topology_of(plans, sizes.rows, max(rank.weight_bytes for rank in memory)),
        arithmetic=devices.arithmetics[0],
        draft_folder=str(draft_folder) if draft_folder else None,
        spare_slots=needs_spare_slots(settings, decoder, draft),
        device_index=devices.device_index,
        adapter_folders=tuple(str(adapter.folder) for adapter in adapters),
        stamps=stamps,
    )
    return Deployment(folder, tokenizer_folder, config, decoder, plan, notes, rank_config, devices.arithmetics, draft)


def _stamp_files(settings: Settings, folder: Path, names: Sequence[str], stamps: Stamps) -> None:
    stamps.add(folder, names)
    if settings.reads_weights:
        stamp_weights(folder, stamps)
