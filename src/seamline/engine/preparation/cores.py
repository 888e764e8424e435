"""What this machine lets a process use, and each rank's share of its cores and NUMA nodes."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path, PurePosixPath

from seamline.planning.shards import share

ROOT = Path("/")


@dataclass(frozen=True)
class Seat:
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
        return cls(nodes, max(1, math.floor(min(len(places), *_quotas(root), math.inf))))

    @property
    def cores(self) -> tuple[int, ...]:
        return tuple(chain(*self.nodes))

    def seats(self, ranks: int, threads: int | None) -> list[Seat]:
        """Deal `threads`, or all usable cores, to the ranks in order, so that neighbours share a NUMA node.

        Only an engine that fills the machine gets cores of its own: two that each took a part would choose the same
        part. Any other keeps each rank to whole nodes, so that it stays near the weights that it has touched.
        """
        total, cores = max(ranks, threads or self.usable), self.cores
        fills, crowded = total == len(cores), total > self.usable
        return [
            Seat(len(own), cores[own.start : own.stop] if fills else self._near(rank, ranks), crowded, rank)
            for rank, own in enumerate(share(total, ranks, rank) for rank in range(ranks))
        ]

    def _near(self, rank: int, ranks: int) -> tuple[int, ...]:
        """The cores of every node that a rank's equal part of the machine reaches into."""
        cores = self.cores
        part = set(cores[rank * len(cores) // ranks : -(-(rank + 1) * len(cores) // ranks)])
        return tuple(core for node in self.nodes if part.intersection(node) for core in node)


def available_bytes() -> int:
    """What the kernel could hand out without swapping, within this process's cgroup."""
    available = 1024 * _fields(Path("/proc/meminfo"))["MemAvailable:"]
    root = Path("/sys/fs/cgroup")
    for folder, limit, usage, cached in (
        (root, "memory.max", "memory.current", "file"),
        (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    ):
        try:
            used = int((folder / usage).read_text()) - _fields(folder / "memory.stat")[cached]
            available = min(available, int((folder / limit).read_text()) - used)
        except (OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
            continue
    return available


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _place(root: Path, core: int) -> tuple[int, int, int]:
    """A core's NUMA node, its first hyperthread, and itself."""
    folder = root / f"sys/devices/system/cpu/cpu{core}"
    node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
    siblings = _read(folder / "topology/thread_siblings_list") or str(core)
    return node, int(siblings.replace("-", ",").split(",")[0]), core


def _quotas(root: Path) -> Iterator[float]:
    """The limit in cores of this process's cgroup and of each one above it, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see the host's path but have its own cgroup mounted as the root, which comes last here.
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
                if quota > 0:
                    yield quota / period


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
