"""Starts the ranks where the settings put them. Each place has imports of its own, which the others are spared."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from seamline.engine.preparation.deployment import Deployment, Job, prepare
from seamline.engine.preparation.hosts import check_hosts
from seamline.engine.settings import Settings
from seamline.engine.supervision.workers import Workers

if TYPE_CHECKING:
    from seamline.engine.cluster.party import Party


def deploy(settings: Settings, progress: Callable[[int, int], None] | None = None) -> tuple[Deployment, Party | None]:
    """`prepare`, in agreement with the other hosts if there are any."""
    check_hosts(settings)
    if settings.nnodes == 1:
        return prepare(settings, progress), None
    from seamline.engine.cluster.meeting import convene

    return convene(settings, progress)


def start_workers(job: Job, progress: Callable[[float], None] | None = None, party: Party | None = None) -> Workers:
    """Return once every rank has loaded. `progress` is told the loaded fraction of all ranks' weights.

    On a host other than 0 it never returns: the process runs its ranks until host 0 ends, and then exits.
    """
    if job.settings.in_process:
        from seamline.engine.supervision.local_workers import LocalWorkers

        return LocalWorkers(job, progress)
    if party and job.settings.node_rank:
        from seamline.engine.cluster.follower import follow

        follow(job, party)
    from seamline.engine.supervision.process_workers import ProcessWorkers

    return ProcessWorkers(job, progress, party)
