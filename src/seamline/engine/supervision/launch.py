"""The steps of a start: settle the flags, deploy the model on all hosts, and start the ranks.

Timelines and ranks in this process need PyTorch, which a front process is otherwise spared. So they are imported late.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from seamline.engine.cluster.meeting import convene
from seamline.engine.cluster.party import Party
from seamline.engine.preparation.auto_layout import auto_settings
from seamline.engine.preparation.deployment import Deployment, Job, prepare
from seamline.engine.preparation.hosts import check_hosts
from seamline.engine.settings import Settings
from seamline.engine.supervision.process_workers import ProcessWorkers
from seamline.engine.supervision.workers import Workers


def settings_for(model: str | os.PathLike[str], flags: Mapping[str, Any]) -> Settings:
    """As `Settings.from_flags`, with the layout of `--auto-layout` chosen and the file of `--trace` begun."""
    settings = (auto_settings if flags.get("auto_layout") is True else Settings.from_flags)(model, **flags)
    if settings.trace:
        from seamline.stream.timeline import start_timeline

        return replace(settings, trace=start_timeline(settings.trace))
    return settings


def deploy(settings: Settings, progress: Callable[[int, int], None] | None = None) -> tuple[Deployment, Party]:
    """`prepare`, in agreement with the other hosts if there are any."""
    check_hosts(settings)
    return convene(settings, progress) if settings.nnodes > 1 else (prepare(settings, progress), Party())


def start_workers(job: Job, progress: Callable[[float], None] | None = None, party: Party | None = None) -> Workers:
    """Return once every rank has loaded. `progress` is told the loaded fraction of all ranks' weights."""
    if job.settings.in_process:
        from seamline.engine.supervision.local_workers import LocalWorkers

        return LocalWorkers(job, progress)
    return ProcessWorkers(job, progress, party or Party())
