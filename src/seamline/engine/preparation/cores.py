"""What this machine lets a process use, and each rank's share of its cores and NUMA nodes."""

import math
import os
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from seamline.engine.preparation.cgroups import ROOT, cpu_quotas, read_or_empty
from seamline.planning.shards import share


@dataclass(frozen=True)
class CpuAffinity:
    """One rank's share of the machine."""

    threads: int
    allowed: tuple[int, ...]  # the cores on which it may run
    crowded: bool  # threads outnumber cores, so a rank that waits must hand its core over
    place: int  # among the ranks of this host

    @property
    def cores(self) -> tuple[int, ...] | None:
        """One for each thread, or None to leave the choice among the allowed ones to the kernel."""
        return self.allowed if len(self.allowed) == self.threads and not self.crowded else None


@dataclass(frozen=True)
class Machine:
    nodes: tuple[tuple[int, ...], ...]  # each NUMA node's cores that affinity allows, a core's hyperthreads together
    usable: int  # how many cores cgroup limits let run at once

    @classmethod
    def detect(cls, root: Path = ROOT) -> "Machine":
        places = sorted(_place(root, core) for core in os.sched_getaffinity(0))
        nodes = tuple(tuple(core for *_, core in node) for _, node in groupby(places, itemgetter(0)))
        return cls(nodes, max(1, math.floor(min(len(places), *cpu_quotas(root), math.inf))))

    @property
    def cores(self) -> tuple[int, ...]:
        return tuple(chain(*self.nodes))

    def affinities(self, ranks: int, threads: int | None) -> list[CpuAffinity]:
        """Deal `threads`, or all usable cores, to the ranks in order, so that neighbours share a NUMA node.

        Only an engine that fills the machine gets cores of its own: two that each took a part would choose the same
        part. Any other keeps each rank to whole nodes, so that it stays near the weights that it has touched.
        """
        total, cores = max(ranks, threads or self.usable), self.cores
        fills, crowded = total == len(cores), total > self.usable
        return [
            CpuAffinity(len(own), cores[own.start : own.stop] if fills else self._near(rank, ranks), crowded, rank)
            for rank, own in enumerate(share(total, ranks, rank) for rank in range(ranks))
        ]

    def _near(self, rank: int, ranks: int) -> tuple[int, ...]:
        """The cores of every node that a rank's equal part of the machine reaches into."""
        cores = self.cores
        part = set(cores[rank * len(cores) // ranks : -(-(rank + 1) * len(cores) // ranks)])
        return tuple(core for node in self.nodes if part.intersection(node) for core in node)


def _place(root: Path, core: int) -> tuple[int, int, int]:
    """A core's NUMA node, its first hyperthread, and itself."""
    folder = root / f"sys/devices/system/cpu/cpu{core}"
    node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
    siblings = read_or_empty(folder / "topology/thread_siblings_list") or str(core)
    return node, int(siblings.replace("-", ",").split(",")[0]), core
