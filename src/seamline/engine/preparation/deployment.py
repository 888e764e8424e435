"""All that happens before a rank starts: find the model, plan it, prove the plan, size the caches, check the files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.opening import open_checkpoint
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
from seamline.engine.preparation.requantization import notes_on_requantization
from seamline.engine.preparation.weight_check import check_weights, header_lists_tensors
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
    path: str  # of the checkpoint
    sizes: CacheConfig
    topology: Topology
    arithmetic: str  # the same on all hosts
    draft_path: str | None = None  # if it is not the target's
    spare_slots: bool = False  # whether each request has a second slot of state, in which a recurrence tries a draft
    device_index: int | None = None  # for ranks in the caller's process. The others take their host's devices in order
    adapter_folders: tuple[str, ...] = ()
    stamps: Stamps = field(default_factory=Stamps)  # of the files of the model, the draft and the adapters


@dataclass(frozen=True)
class Deployment:
    """What the engine process knows of the model that it is about to run."""

    path: Path  # the model's folder or GGUF file
    tokenizer_path: Path  # the same, unless --tokenizer-path names another
    config: Config
    decoder: Decoder
    plan: Plan
    notes: list[str]  # warnings for the user
    rank_config: RankConfig
    arithmetics: list[str]  # those that this host can do, the fastest first
    draft: PlannedDraft | None = None
    draft_model: DraftModel | None = None


def prepare_deployment(settings: Settings, progress: Callable[[int, int], None] | None = None) -> Deployment:
    """Whatever the config or a GGUF's header can refuse is refused before any weight is downloaded.

    `progress` gets the bytes downloaded so far, and their total.
    """
    tokenizer_path = find_tokenizer(settings)

    def before_weights(path: Path) -> None:
        deployment = _plan_deployment(settings, path, tokenizer_path or path, Stamps())
        if header_lists_tensors(settings, deployment.config):
            _with_checked_tensors(deployment)

    path = find_model(settings, progress, before_weights)
    stamps = Stamps()
    with stamps.checked():
        return _with_checked_tensors(_plan_deployment(settings, path, tokenizer_path or path, stamps))


def _with_checked_tensors(deployment: Deployment) -> Deployment:
    """Check those of the model and of its draft, and add what the draft's tell."""
    settings, path = deployment.rank_config.settings, deployment.path
    if settings.reads_weights:
        check_weights(path, deployment.config, deployment.decoder)
    if not deployment.draft:
        return deployment
    draft_path = Path(deployment.rank_config.draft_path or path)
    return replace(deployment, draft_model=open_draft(settings, deployment.draft, draft_path, deployment.decoder))


def _plan_deployment(settings: Settings, path: Path, tokenizer_path: Path, stamps: Stamps) -> Deployment:
    """All that can be done without the model's weights. Each file is added to `stamps` before it is read."""
    checkpoint = open_checkpoint(path)
    checkpoint.stamp(stamps, settings.reads_weights)
    config = Config.of(checkpoint, settings.json_model_override_args)
    decoder = build_decoder(config)
    if settings.reads_weights and config.unloadable:
        raise CheckpointError(config.unloadable)
    settings = with_dtypes(settings, config)
    plan = decoder.plan(settings.layout, settings.numerics)

    draft_path = find_draft(settings)
    if draft_path:
        open_checkpoint(draft_path).stamp(stamps, settings.reads_weights)
    draft = plan_draft(settings, config, decoder, draft_path)
    plans = [plan, draft.plan] if draft else [plan]
    for each_plan in plans:
        check(each_plan)

    notes = [*config.notes, *ineffective_flags(settings, config, decoder)]
    notes += notes_on_requantization(settings, config, decoder)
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
        path=str(path),
        sizes=sizes,
        topology=topology_of(plans, sizes.rows, max(rank.weight_bytes for rank in memory)),
        arithmetic=devices.arithmetics[0],
        draft_path=str(draft_path) if draft_path else None,
        spare_slots=needs_spare_slots(settings, decoder, draft),
        device_index=devices.device_index,
        adapter_folders=tuple(str(adapter.folder) for adapter in adapters),
        stamps=stamps,
    )
    return Deployment(path, tokenizer_path, config, decoder, plan, notes, rank_config, devices.arithmetics, draft)
