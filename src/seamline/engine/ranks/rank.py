"""One rank: its shards, its caches, and the runners that replay its steps."""

from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path

import torch

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.tensors import Tensors
from seamline.engine.preparation.adapters import reopen_adapters
from seamline.engine.preparation.arithmetic import BFLOAT16_DOT
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.draft_model import plan_draft
from seamline.engine.preparation.memory import precision_of
from seamline.executor.audit import Audit
from seamline.executor.buckets import fullest_bucket
from seamline.executor.descriptor import StepDescriptor
from seamline.executor.recorder import Recorder
from seamline.executor.runner import Answers, ModelRunner, RunStep
from seamline.executor.stage import LoadedStage
from seamline.executor.tables import AllRows, SelectedRows
from seamline.executor.timeline import Timeline
from seamline.executor.tracer import Lane
from seamline.executor.workspace import Workspace
from seamline.kernels import cuda_graphs
from seamline.kernels.backend import Backend
from seamline.kernels.reference.backend import ReferenceBackend
from seamline.loading.lora import LoraLoader
from seamline.loading.packing import PackingLoader
from seamline.models.registry import describe
from seamline.planning.plan import Plan
from seamline.transport.interface import Transport

LOGIT_BYTES = 32 << 20  # the head runs on as many rows at once as keep their logits within this
PADDED_LOGIT_BYTES = 256 << 20  # on a device, where each run of the head costs a launch and a read


def open_backend(job: RankConfig, threads: int, cores: Sequence[int] | None) -> Backend:
    settings = job.settings
    if settings.kernels == "reference":
        return ReferenceBackend(settings.device)
    if settings.kernels == "triton":
        from seamline.kernels.triton.backend import TritonBackend

        return TritonBackend(settings.device, settings.dtype, settings.exact)
    from seamline.kernels.cpu.backend import CpuBackend

    return CpuBackend(threads, cores, "bfloat16" if job.arithmetic == BFLOAT16_DOT else "float32")


def _replays_graphs(job: RankConfig) -> bool:
    """A graph leaves out what ops do on the host: auditing, timing, and taking turns with other ranks."""
    settings = job.settings
    takes_turns = settings.in_process and settings.layout.replica_ranks > 1
    watched = settings.disable_replay or settings.audit or settings.trace
    return cuda_graphs.can_capture(settings.device) and not (takes_turns or watched)


class Rank:
    def __init__(
        self,
        job: RankConfig,
        rank: int,
        backend: Backend,
        transport: Transport,
        progress: Callable[[float], None] | None,
    ) -> None:
        """`rank` counts within the replica."""
        with job.stamps.checked():
            self._load(job, rank, backend, transport, progress)

    def _load(
        self,
        job: RankConfig,
        rank: int,
        backend: Backend,
        transport: Transport,
        progress: Callable[[float], None] | None,
    ) -> None:
        settings, sizes = job.settings, job.sizes
        config = Config.read(Path(job.folder), settings.json_model_override_args)
        decoder = describe(config)
        plan = decoder.plan(settings.layout, settings.numerics)
        draft = plan_draft(settings, config, decoder, Path(job.draft_folder) if job.draft_folder else None)
        slots = sizes.running * (1 + job.spare_slots) + sizes.snapshots

        def open_loader(folder: str, config: Config, decoder: Decoder, keeps_rings: bool) -> PackingLoader:
            dummy = settings.load_format == "dummy"
            tensors = DummyTensors(config.dtype) if dummy else Tensors.open(Path(folder), decoder.name_map, config)
            room = sizes.pages, slots, sizes.rows, sizes.context
            return PackingLoader(tensors, backend, precision_of(settings, config), *room, keeps_rings)

        loader, loaded = open_loader(job.folder, config, decoder, keeps_rings=True), {}
        adapting = LoraLoader(loader, reopen_adapters(job.adapter_folders, decoder), backend, settings.dtype)
        job.stamps.check()  # now too, so that a change is not found only after minutes of loading
        for index, stage in decoder.load(plan, rank, adapting):
            loaded[index] = stage
            if progress:
                progress(len(loaded) / plan.parts.count(rank // settings.layout.tp_size))
        self._models = [_runner_of(job, rank, decoder, plan, loaded, loader.states, backend, transport)]

        if draft:
            decoder, lender = draft.draft.decoder, loader
            loader = open_loader(job.draft_folder or job.folder, draft.config, decoder, keeps_rings=False)
            loaded = dict(decoder.load(draft.plan, rank, loader, lender))
            self._models.append(_runner_of(job, rank, decoder, draft.plan, loaded, loader.states, backend, transport))

    def step(self, descriptor: StepDescriptor) -> Generator[None, None, Answers]:
        """Yields while it waits for a rank of this process. Returns the replies whose home it is, with their places."""
        return self._models[descriptor.draft](descriptor)


def _runner_of(
    job: RankConfig,
    rank: int,
    decoder: Decoder,
    plan: Plan,
    loaded: Mapping[int, LoadedStage],
    states: Sequence[torch.Tensor],
    backend: Backend,
    transport: Transport,
) -> RunStep:
    """For the target or its draft, as one rank holds it."""
    settings, sizes, layout = job.settings, job.sizes, plan.layout
    within = rank % layout.tp_size
    logit_bytes = PADDED_LOGIT_BYTES if settings.pad_steps else LOGIT_BYTES
    chunk_rows = max(1, min(sizes.rows * layout.attn_dp_size, logit_bytes // (4 * decoder.vocabulary)))

    def new_lane(number: int) -> Lane:
        rows = AllRows(layout, within, sizes.rows, sizes.listed_pages)
        audit = Audit(plan, rank) if settings.audit else None
        workspace = Workspace(backend.device, settings.pad_steps)
        return Lane(number, rows, SelectedRows(within, chunk_rows), workspace, audit)

    timeline = Timeline(Path(settings.trace), rank) if settings.trace else None
    if timeline:
        loaded, transport = timeline.around_stages(plan, loaded), timeline.around_transport(transport)
    graph = cuda_graphs.Graphs().program if _replays_graphs(job) else None
    fullest = fullest_bucket(sizes.rows, layout) if settings.pad_steps else None
    recorder = Recorder(plan, rank, loaded, backend, transport, new_lane, not settings.disable_replay, fullest, graph)
    run = ModelRunner(recorder, states).step
    return timeline.around_steps(run) if timeline else run
