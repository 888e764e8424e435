import pytest

from seamline.engine.preparation.cgroups import available_bytes

GIB = 1 << 30
JOB = "system.slice/slurmstepd.scope/job_7"


def version_2(folder, limit, used=0, cached=0, shared=0, high="max"):
    stat = f"anon {used - cached}\nfile {cached}\nshmem {shared}"
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


def version_1(folder, limit, used=0, cached=0):
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": f"total_cache {cached}"}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "gibibytes"),
    [
        ("", {}, 64),
        ("0::/", version_2("", 8 * GIB, used=3 * GIB, cached=2 * GIB), 7),
        ("0::/", version_2("", 8 * GIB, used=3 * GIB, cached=2 * GIB, shared=GIB), 6),
        ("0::/", version_2("", 128 * GIB), 64),
        ("0::/", version_2("", GIB, used=2 * GIB), 0),
        ("0::/a", version_2("a", 8 * GIB, high=5 * GIB), 5),
        (f"0::/{JOB}/step_0", version_2(JOB, 4 * GIB, used=GIB) | version_2(f"{JOB}/step_0", "max"), 3),
        ("0::/a/b", version_2("a", 16 * GIB) | version_2("a/b", 2 * GIB), 2),
        ("0::/a/b", version_2("a", 16 * GIB, used=15 * GIB) | version_2("a/b", 2 * GIB), 1),  # a sibling has the rest
        ("0::/a/b", version_2("a/c", GIB), 64),
        ("4:memory:/slurm/job/task\n0::/", version_1("slurm/job", 4 * GIB, 2 * GIB, GIB) | version_1("", 1 << 62), 3),
        ("4:memory:/docker/seen-only-by-the-host", version_1("", 4 * GIB), 4),
        ("4:memory:/\n3:cpu:/a", version_1("a", GIB), 64),
    ],
)
def test_the_tightest_memory_limit_on_the_path_counts(tmp_path, cgroup, files, gibibytes):
    host = {"proc/meminfo": f"MemTotal: {96 << 20} kB\nMemAvailable: {64 << 20} kB", "proc/self/cgroup": cgroup}
    for name, text in (host | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(tmp_path) == gibibytes * GIB
