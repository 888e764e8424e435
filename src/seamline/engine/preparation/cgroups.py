"""The CPU time and the memory that this process may use, under version 1 or 2 of Linux's cgroups.

A limit binds its cgroup and all below it. Slurm and systemd set theirs on a job or a slice, some levels above the
process, so every cgroup on the path counts.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_quotas(root: Path = ROOT) -> Iterator[float]:
    """Each limit on the path, in cores."""
    for version, folder in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        text = " ".join(read_or_empty(folder / name) for name in names)
        try:
            quota, period = map(int, text.split())
        except ValueError:  # no such file, or "max"
            continue
        if quota > 0:
            yield quota / period


def available_bytes(root: Path = ROOT) -> int:
    """What the kernel could hand out without swapping, and without passing any limit on the path."""
    host_bytes = 1024 * _read_counters(root / "proc/meminfo")["MemAvailable:"]
    return max(0, min([host_bytes, *_bytes_under_limits(root)]))


def read_or_empty(path: Path) -> str:
    """A file of /proc or /sys, which this kernel or container may lack."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _bytes_under_limits(root: Path) -> Iterator[int]:
    """How far the usage lies below each limit on the path."""
    for version, folder in _cgroups(root, "memory"):
        # The kernel drops cached files to make room. It counts shared memory among them, but cannot drop that.
        stat = _read_counters(folder / "memory.stat")
        if version == 1:
            limit_files = ["memory.limit_in_bytes"]
            usage_file = "memory.usage_in_bytes"
            droppable = stat.get("total_cache", 0) - stat.get("total_shmem", 0)
        else:
            limit_files = ["memory.max", "memory.high"]  # above `high`, a process is throttled
            usage_file = "memory.current"
            droppable = stat.get("file", 0) - stat.get("shmem", 0)
        used = int(read_or_empty(folder / usage_file) or 0) - droppable
        for name in limit_files:
            try:
                limit = int(read_or_empty(folder / name))
            except ValueError:  # no such file, or "max"
                continue
            yield limit - used


def _cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """The version and the folder of this process's cgroup for a controller, and of each cgroup above it."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version = 1 if controllers else 2
        # A container may see the host's path but have its own cgroup mounted as the root, which comes last here.
        own_group = PurePosixPath(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            yield version, root / "sys/fs/cgroup" / controllers / group


def _read_counters(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line."""
    counters = {}
    for line in read_or_empty(path).splitlines():
        name, value, *_unit = line.split()
        counters[name] = int(value)
    return counters
