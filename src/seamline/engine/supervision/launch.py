"""The steps of a start: settle the flags, deploy the model on all hosts, and start the ranks.

Each kind of engine imports only what it needs. A front process is spared PyTorch, and an engine in one process runs
without msgspec, which a bare GPU machine may lack.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from seamline.engine.preparation.auto_layout import auto_settings
from seamline.engine.preparation.deployment import Deployment, RankConfig, prepare
from seamline.engine.preparation.hosts import check_hosts
from seamline.engine.settings import CLUSTER_KEY_VARIABLE, Keys, Settings
from seamline.engine.supervision.workers import Workers

if TYPE_CHECKING:
    from seamline.engine.cluster.host_group import HostGroup


def settings_for(model: str | os.PathLike[str], flags: Mapping[str, Any]) -> Settings:
    """As `Settings.from_flags`, with the layout of `--auto-layout` chosen and the file of `--trace` begun."""
    settings = (auto_settings if flags.get("auto_layout") is True else Settings.from_flags)(model, **flags)
    if settings.trace:
        from seamline.executor.timeline import start_timeline

        return replace(settings, trace=start_timeline(settings.trace))
    return settings


def deploy(
    settings: Settings, progress: Callable[[int, int], None] | None = None
) -> tuple[Deployment, HostGroup | None]:
    """`prepare`, in agreement with the other hosts if there are any."""
    check_hosts(settings)
    cluster_key = (settings.keys.cluster_key or os.environ.get(CLUSTER_KEY_VARIABLE, "")).strip()
    settings = replace(settings, keys=Keys())  # the job, which is sent to the ranks, holds no key
    if settings.nnodes == 1:
        return prepare(settings, progress), None
    from seamline.engine.cluster.rendezvous import rendezvous

    return rendezvous(settings, cluster_key, progress)


@contextmanager
def on_host_0(job: RankConfig, host_group: HostGroup | None) -> Iterator[None]:
    """Only host 0 runs the block, and tells the others if that fails. They run their ranks until it ends, and exit."""
    if host_group and job.settings.node_rank:
        from seamline.engine.cluster.follower import follow

        follow(job, host_group)
    try:
        yield
    except BaseException as error:
        if host_group:
            host_group.send_exit(error)
        raise


def start_workers(
    job: RankConfig, progress: Callable[[float], None] | None = None, host_group: HostGroup | None = None
) -> Workers:
    """Return once every rank has loaded. `progress` is told the loaded fraction of all ranks' weights."""
    if job.settings.in_process:
        from seamline.engine.supervision.local_workers import LocalWorkers

        return LocalWorkers(job, progress)
    from seamline.engine.supervision.process_workers import ProcessWorkers

    return ProcessWorkers(job, progress, host_group)
