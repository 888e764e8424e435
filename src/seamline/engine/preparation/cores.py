"""The cores that this process may use, and each rank's share of them and of the NUMA nodes."""

import math
import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from seamline.engine.preparation.cgroups import ROOT, cpu_quotas, read_or_empty
from seamline.planning.shards import share


@dataclass(frozen=True)
class CpuAffinity:
    """One rank's share of the machine."""

    threads: int
    allowed: tuple[int, ...]  # the cores on which it may run
    crowded: bool  # threads outnumber cores, so a rank that waits must hand its core over
    place: int  # its index among the ranks of this host

    @property
    def cores(self) -> tuple[int, ...] | None:
        """The core to which each thread is pinned, or None to leave the choice among the allowed ones to Linux."""
        if len(self.allowed) == self.threads and not self.crowded:
            return self.allowed
        return None


@dataclass(frozen=True)
class Machine:
    nodes: tuple[tuple[int, ...], ...]  # each NUMA node's cores that affinity allows, a core's hyperthreads together
    usable: int  # how many cores cgroup limits let run at once

    @classmethod
    def detect(cls, root: Path = ROOT) -> "Machine":
        allowed = os.sched_getaffinity(0)
        cores_by_node: dict[int, list[int]] = {}
        for core in sorted(allowed, key=lambda core: (_first_hyperthread(root, core), core)):
            cores_by_node.setdefault(_numa_node(root, core), []).append(core)
        nodes = tuple(tuple(cores_by_node[node]) for node in sorted(cores_by_node))
        usable = math.floor(min([len(allowed), *cpu_quotas(root)]))
        return cls(nodes, max(1, usable))

    @property
    def cores(self) -> tuple[int, ...]:
        return tuple(chain(*self.nodes))

    def affinities(self, ranks: int, threads: int | None) -> list[CpuAffinity]:
        """Deal `threads`, or all usable cores, to the ranks in order, so that neighbours share a NUMA node.

        Only an engine that fills the machine gets cores of its own: two that each took a part would choose the same
        part. Any other keeps each rank to whole nodes, so that it stays near the weights that it has touched.
        """
        cores = self.cores
        total_threads = max(ranks, threads or self.usable)
        fills_machine = total_threads == len(cores)
        crowded = total_threads > self.usable
        affinities = []
        for rank in range(ranks):
            own = share(total_threads, ranks, rank)
            allowed = cores[own.start : own.stop] if fills_machine else self._cores_of_nearest_nodes(rank, ranks)
            affinities.append(CpuAffinity(len(own), allowed, crowded, rank))
        return affinities

    def _cores_of_nearest_nodes(self, rank: int, ranks: int) -> tuple[int, ...]:
        """The cores of every node that a rank's equal part of the machine reaches into."""
        cores = self.cores
        first = rank * len(cores) // ranks
        stop = math.ceil((rank + 1) * len(cores) / ranks)
        own_part = set(cores[first:stop])
        return tuple(chain.from_iterable(node for node in self.nodes if own_part.intersection(node)))


def _numa_node(root: Path, core: int) -> int:
    links = _core_folder(root, core).glob("node[0-9]*")
    return min((int(link.name.removeprefix("node")) for link in links), default=0)


def _first_hyperthread(root: Path, core: int) -> int:
    """The lowest number among those that share this one's physical core. Linux lists them as `0,4` or `0-1`."""
    siblings = read_or_empty(_core_folder(root, core) / "topology/thread_siblings_list") or str(core)
    return int(siblings.replace("-", ",").split(",")[0])


def _core_folder(root: Path, core: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{core}"
