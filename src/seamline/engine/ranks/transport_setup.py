"""Chooses the transport between a replica's rank processes: device links, Gloo, shared memory, or a mixture."""

from collections.abc import Callable
from dataclasses import replace

from seamline.engine.preparation.cores import CpuAffinity
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.transport.device_links import connect_device
from seamline.transport.distributed import DistributedTransport
from seamline.transport.interface import Network, Transport
from seamline.transport.mixed import MixedTransport
from seamline.transport.process_groups import ProcessGroups
from seamline.transport.shared_memory import SharedMemoryTransport, SharedRegion, Waiting
from seamline.transport.status_table import RankStatus

TransportFactory = Callable[[int, CpuAffinity, RankStatus], Transport]
"""A rank calls it in its own process, with its number within the replica."""


def prepare_transport(rank_config: RankConfig, replica: int, network: Network | None) -> TransportFactory:
    """Call this before the fork. It creates what a replica's ranks on this host must inherit to find each other."""
    if rank_config.settings.pad_steps:
        return _device_links(rank_config, replica, network)
    if rank_config.settings.transport == "gloo":
        return _gloo(rank_config, replica, network)
    return _shared_memory(rank_config, replica, network)


def _device_links(rank_config: RankConfig, replica: int, network: Network | None) -> TransportFactory:
    process_groups = ProcessGroups(rank_config.topology, network, replica)

    def make_transport(rank: int, affinity: CpuAffinity, rank_status: RankStatus) -> Transport:
        return connect_device(process_groups, rank, rank_config.settings.device, affinity.place, rank_status)

    return make_transport


def _gloo(rank_config: RankConfig, replica: int, network: Network | None) -> TransportFactory:
    process_groups = ProcessGroups(rank_config.topology, network, replica)

    def make_transport(rank: int, affinity: CpuAffinity, rank_status: RankStatus) -> Transport:
        return DistributedTransport(process_groups, rank, rank_status)

    return make_transport


def _shared_memory(rank_config: RankConfig, replica: int, network: Network | None) -> TransportFactory:
    """The groups that have a member on another host use Gloo instead."""
    topology = rank_config.topology
    region = SharedRegion(topology)
    remote_groups = _groups_beyond_this_host(rank_config, replica)
    process_groups = None
    if remote_groups:
        process_groups = ProcessGroups(replace(topology, groups=remote_groups), network, replica)

    def make_transport(rank: int, affinity: CpuAffinity, rank_status: RankStatus) -> Transport:
        waiting = Waiting.YIELD if affinity.crowded else Waiting.SPIN
        local = SharedMemoryTransport(region, rank, rank_status, waiting)
        if process_groups is None:
            return local
        return MixedTransport(local, DistributedTransport(process_groups, rank, rank_status), remote_groups)

    return make_transport


def _groups_beyond_this_host(rank_config: RankConfig, replica: int) -> tuple[tuple[int, ...], ...]:
    local_ranks = ranks_on(rank_config.settings)
    first_rank = replica * rank_config.topology.ranks
    groups = []
    for group in rank_config.topology.groups:
        if any(first_rank + member not in local_ranks for member in group):
            groups.append(group)
    return tuple(groups)
