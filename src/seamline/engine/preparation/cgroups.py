"""The CPU time and the memory that this process may use, under version 1 or 2 of Linux's cgroups.

A limit binds its cgroup and all below it. Slurm and systemd set theirs on a job or a slice, some levels above the
process, so every cgroup on the path counts.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_quotas(root: Path = ROOT) -> Iterator[float]:
    """Each limit on the path, in cores."""
    for version, folder in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join(read_or_empty(folder / name) for name in names).split())
            if quota > 0:
                yield quota / period


def available_bytes(root: Path = ROOT) -> int:
    """What the kernel could hand out without swapping, and without passing any limit on the path."""
    on_host = 1024 * _counters(root / "proc/meminfo")["MemAvailable:"]
    return max(0, min([on_host, *_room_under_limits(root)]))


def _room_under_limits(root: Path) -> Iterator[int]:
    for version, folder in _cgroups(root, "memory"):
        # The kernel drops cached files to make room. It counts shared memory among them, but cannot drop that.
        stat = _counters(folder / "memory.stat")
        if version == 1:
            limits, usage = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
            droppable = stat.get("total_cache", 0) - stat.get("total_shmem", 0)
        else:
            limits, usage = ["memory.max", "memory.high"], "memory.current"  # above `high`, a process is throttled
            droppable = stat.get("file", 0) - stat.get("shmem", 0)
        used = int(read_or_empty(folder / usage) or 0) - droppable
        for name in limits:
            with suppress(ValueError):  # no such file, or "max"
                yield int(read_or_empty(folder / name)) - used


def _cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """The version and the folder of this process's cgroup for a controller, and of each cgroup above it."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may see the host's path but have its own cgroup mounted as the root, which comes last here.
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            yield 1 if controllers else 2, root / "sys/fs/cgroup" / controllers / group


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read_or_empty(path).splitlines())}


def read_or_empty(path: Path) -> str:
    """A file of /proc or /sys, which this kernel or container may lack."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
