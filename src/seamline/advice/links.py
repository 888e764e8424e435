"""How long a collective takes: rings within each host, and rings of each host's devices across the network."""

from functools import lru_cache
from math import ceil, log2

from seamline.advice.hardware import Hardware
from seamline.planning.declarations import Collective
from seamline.planning.layout import Layout
from seamline.planning.placement import Group
from seamline.planning.shards import shares


def collective_seconds(collective: Collective, group: Group, size: float, layout: Layout, hardware: Hardware) -> float:
    """`size` is the bytes of the whole value: what a member ends with in an all-gather, and otherwise starts with."""
    link, network = (
        rate * 1e9 * hardware.link_efficiency for rate in (hardware.link_gb_per_s, hardware.network_gb_per_s)
    )
    link_latency, network_latency = hardware.link_us * 1e-6, hardware.network_us * 1e-6
    if collective is Collective.SEND:
        crosses = _hosts(Group(layout.replica_ranks), layout.ranks, hardware.devices_per_host) > 1
        return network_latency + size / network if crosses else link_latency + size / link

    hosts = _hosts(group, layout.ranks, hardware.devices_per_host)
    local = ceil(group.size / hosts)
    if collective is Collective.ALL_TO_ALL:
        slowest = max((local - 1) / link, (group.size - local) / network) * size / group.size
        return link_latency * log2(local) + network_latency * (hosts > 1) + slowest
    passes = 2 if collective is Collective.ALL_REDUCE else 1  # it scatters, then gathers
    within = link_latency * log2(local) + passes * size * (local - 1) / local / link
    return within + passes * (network_latency * log2(hosts) + size / local * (hosts - 1) / hosts / network)


@lru_cache(maxsize=4096)
def _hosts(group: Group, ranks: int, devices_per_host: int) -> int:
    """The most hosts that any one such group touches. Ranks are dealt evenly to as few hosts as will hold them."""
    hosts = shares(ranks, ceil(ranks / devices_per_host))
    host_of = [host for host, members in enumerate(hosts) for _ in members]
    groups = dict.fromkeys(map(group.of, range(ranks)))
    return max(len({host_of[member] for member in members}) for members in groups)
