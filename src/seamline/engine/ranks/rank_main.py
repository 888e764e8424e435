"""The life of a rank in a process of its own: connect, load, then answer steps until the front goes."""

import os
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from seamline.engine.preparation.cores import CpuAffinity
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import Channel, LoadProgress, Ready, StepOutput, frame
from seamline.engine.ranks.rank import Rank, open_backend
from seamline.executor.descriptor import StepDescriptor
from seamline.executor.runner import Answers
from seamline.transport.device_links import connect_device
from seamline.transport.distributed import DistributedTransport
from seamline.transport.interface import Network, Transport
from seamline.transport.mixed import MixedTransport
from seamline.transport.process_groups import ProcessGroups, serve_store
from seamline.transport.shared_memory import SharedMemoryTransport, SharedRegion, Waiting
from seamline.transport.status_table import RankStatus

Connect = Callable[[int, CpuAffinity, RankStatus], Transport]

PROGRESS_STEP = 0.01


def connector(job: RankConfig, replica: int, network: Network | None) -> Connect:
    """Make what a replica's ranks on this host must inherit in order to find each other, and the rest."""
    topology, here = job.topology, ranks_on(job.settings)
    if job.settings.pad_steps:
        meeting = ProcessGroups(topology, network, replica)
        return lambda rank, affinity, rank_status: connect_device(
            meeting, rank, job.settings.device, affinity.place, rank_status
        )
    if job.settings.transport == "gloo":
        rendezvous = ProcessGroups(topology, network, replica)
        return lambda rank, affinity, rank_status: DistributedTransport(rendezvous, rank, rank_status)
    segment = SharedRegion(topology)

    def near(rank: int, affinity: CpuAffinity, rank_status: RankStatus) -> Transport:
        return SharedMemoryTransport(segment, rank, rank_status, Waiting.YIELD if affinity.crowded else Waiting.SPIN)

    first = replica * topology.ranks
    crossing = tuple(group for group in topology.groups if any(first + rank not in here for rank in group))
    if not crossing:
        return near
    far = ProcessGroups(replace(topology, groups=crossing), network, replica)
    return lambda rank, affinity, rank_status: MixedTransport(
        near(rank, affinity, rank_status), DistributedTransport(far, rank, rank_status), crossing
    )


def serve(
    job: RankConfig,
    number: int,
    affinity: CpuAffinity,
    connect: Connect,
    rank_status: RankStatus,
    channel: Channel,
    network: Network | None,
) -> None:
    """`number` counts within the engine."""
    within = number % job.topology.ranks
    reported = 0.0

    def report(loaded: float) -> None:
        nonlocal reported
        if loaded >= min(reported + PROGRESS_STEP, 1):
            reported = loaded
            channel.send(frame(LoadProgress(loaded)))

    try:
        os.sched_setaffinity(0, affinity.allowed)  # before any weight is touched, so that it lands on this NUMA node
        torch.set_num_threads(affinity.threads)
        _store = serve_store(network) if network and number == 0 else None
        transport = connect(within, affinity, rank_status)
        rank = Rank(job, within, open_backend(job, affinity.threads, affinity.cores), transport, report)
        channel.send(frame(Ready()))
        decode = msgspec.msgpack.Decoder(StepDescriptor).decode
        for body in channel.frames():
            channel.send(frame(StepOutput(_run(rank, decode(body)))))
    except Exception as error:
        channel.fail(error)


def _run(rank: Rank, descriptor: StepDescriptor) -> Answers:
    try:
        next(rank.step(descriptor))
    except StopIteration as end:
        answer: Answers = end.value
        return answer
    raise AssertionError("a step yields only to ranks of its own process")
