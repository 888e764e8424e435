"""Puts together the loop that a deployment needs: a scheduler for each replica, and a meter of their traffic."""

from seamline.advice.traffic import Traffic
from seamline.cache.page_pool import PagePool
from seamline.cache.snapshots import Snapshots
from seamline.engine.preparation.deployment import Deployment
from seamline.engine.preparation.memory import precision_of
from seamline.engine.scheduling.dp_group import DPGroup
from seamline.engine.scheduling.drafters import LOOKUP_STEPS, MODEL_STEPS, DraftConfig
from seamline.engine.scheduling.engine_loop import EngineLoop, Meter
from seamline.engine.scheduling.scheduler import Scheduler, StepLimits


def loop_for(deployment: Deployment) -> EngineLoop:
    layout = deployment.plan.layout
    schedulers = [_scheduler(deployment) for _ in range(layout.dp_size)]
    return EngineLoop(schedulers, _meter(deployment) if layout.replica_ranks > 1 else None)


def _meter(deployment: Deployment) -> Meter:
    settings, draft = deployment.job.settings, deployment.draft
    traffic = [Traffic(deployment.decoder, deployment.plan, precision_of(settings, deployment.config))]
    if draft:
        traffic.append(Traffic(draft.draft.decoder, draft.plan, precision_of(settings, draft.config)))
    return lambda descriptor: traffic[descriptor.draft].of(descriptor)


def _drafting(deployment: Deployment) -> DraftConfig | None:
    settings, sizes, model = deployment.job.settings, deployment.job.sizes, deployment.draft_model
    if not settings.speculative_algorithm:
        return None
    steps = settings.speculative_num_steps or (MODEL_STEPS if model else LOOKUP_STEPS)
    return DraftConfig(steps, sizes.rows, model, deployment.decoder.scans, sizes.running + sizes.snapshots)


def _scheduler(deployment: Deployment) -> Scheduler:
    settings, sizes, layers = deployment.job.settings, deployment.job.sizes, deployment.decoder.layers
    reuse = not settings.disable_radix_cache and (sizes.snapshots > 0 or not deployment.decoder.recurrent)

    def group() -> DPGroup:
        snapshots = Snapshots(range(sizes.running, sizes.running + sizes.snapshots)) if sizes.snapshots else None
        pool = PagePool(sizes.pages, reuse_prefixes=reuse, snapshots=snapshots)
        return DPGroup(pool, sizes.running, exact=settings.exact, drafting=_drafting(deployment))

    groups = [group() for _ in range(settings.layout.attn_dp_size)]
    stride = settings.split_prefill_layers
    runs = [(first, min(first + stride, layers)) for first in range(0, layers, stride)] if stride else []
    return Scheduler(groups, StepLimits(sizes.rows, settings.layout.pp_size, runs))
