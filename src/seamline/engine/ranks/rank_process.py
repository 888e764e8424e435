"""The life of a rank in a process of its own: connect, load, then answer steps until the front goes."""

import os
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from seamline.engine.preparation.cores import Seat
from seamline.engine.preparation.deployment import Job
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import Answered, Channel, Loading, Ready, frame
from seamline.engine.ranks.rank import Rank, open_backend
from seamline.stream.descriptor import Descriptor
from seamline.stream.runner import Answers
from seamline.transport.board import Stand
from seamline.transport.device_links import connect_device
from seamline.transport.distributed import DistributedTransport
from seamline.transport.interface import Network, Transport
from seamline.transport.mixed import MixedTransport
from seamline.transport.rendezvous import Rendezvous, serve_store
from seamline.transport.shared_memory import Segment, SharedMemoryTransport, Waiting

Connect = Callable[[int, Seat, Stand], Transport]

PROGRESS_STEP = 0.01


def connector(job: Job, replica: int, network: Network | None) -> Connect:
    """Make what a replica's ranks on this host must inherit in order to find each other, and the rest."""
    wiring, here = job.wiring, ranks_on(job.settings)
    if job.settings.pad_steps:
        meeting = Rendezvous(wiring, network, replica)
        return lambda rank, seat, stand: connect_device(meeting, rank, job.settings.device, seat.place, stand)
    if job.settings.transport == "gloo":
        rendezvous = Rendezvous(wiring, network, replica)
        return lambda rank, seat, stand: DistributedTransport(rendezvous, rank, stand)
    segment = Segment(wiring)

    def near(rank: int, seat: Seat, stand: Stand) -> Transport:
        return SharedMemoryTransport(segment, rank, stand, Waiting.YIELD if seat.crowded else Waiting.SPIN)

    first = replica * wiring.ranks
    crossing = tuple(group for group in wiring.groups if any(first + rank not in here for rank in group))
    if not crossing:
        return near
    far = Rendezvous(replace(wiring, groups=crossing), network, replica)
    return lambda rank, seat, stand: MixedTransport(
        near(rank, seat, stand), DistributedTransport(far, rank, stand), crossing
    )


def serve(
    job: Job, number: int, seat: Seat, connect: Connect, stand: Stand, channel: Channel, network: Network | None
) -> None:
    """`number` counts within the engine."""
    within = number % job.wiring.ranks
    reported = 0.0

    def report(loaded: float) -> None:
        nonlocal reported
        if loaded >= min(reported + PROGRESS_STEP, 1):
            reported = loaded
            channel.send(frame(Loading(loaded)))

    try:
        os.sched_setaffinity(0, seat.allowed)  # before any weight is touched, so that it lands on this NUMA node
        torch.set_num_threads(seat.threads)
        _store = serve_store(network) if network and number == 0 else None
        transport = connect(within, seat, stand)
        rank = Rank(job, within, open_backend(job, seat.threads, seat.cores), transport, report)
        channel.send(frame(Ready()))
        decode = msgspec.msgpack.Decoder(Descriptor).decode
        for body in channel.frames():
            channel.send(frame(Answered(_run(rank, decode(body)))))
    except Exception as error:
        channel.fail(error)


def _run(rank: Rank, descriptor: Descriptor) -> Answers:
    try:
        next(rank.step(descriptor))
    except StopIteration as end:
        answer: Answers = end.value
        return answer
    raise AssertionError("a step yields only to ranks of its own process")
