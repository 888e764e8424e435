"""The proportional memory (PSS) of this process and its descendants, in which a shared page counts once."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SAMPLE_SECONDS = 0.1


class PeakMemory:
    def __init__(self) -> None:
        self.bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Sample while the block runs, and once at its end."""
        block_ended = threading.Event()

        def watch() -> None:
            is_last = False
            while not is_last:
                is_last = block_ended.wait(SAMPLE_SECONDS)
                self.bytes = max(self.bytes, sum(map(_pss_bytes, _process_tree())))

        watcher = threading.Thread(target=watch, name="seamline-memory", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            block_ended.set()
            watcher.join()


def _process_tree() -> list[int]:
    children = defaultdict(list)
    for process in Path("/proc").iterdir():
        if process.name.isdecimal():
            with suppress(OSError):  # it has ended meanwhile
                after_name = (process / "stat").read_bytes().rpartition(b")")[2]  # the name may hold anything
                _state, parent, *_ = after_name.split()
                children[int(parent)].append(int(process.name))
    pids = [os.getpid()]
    for pid in pids:  # which grows on the way
        pids += children[pid]
    return pids


def _pss_bytes(pid: int) -> int:
    for name in ("smaps_rollup", "smaps"):  # some sandboxes have only the second, which is slower to read
        with suppress(OSError):
            mappings = Path(f"/proc/{pid}/{name}").read_bytes()
            kibibytes = re.findall(rb"^Pss: +(\d+)", mappings, re.MULTILINE)
            return 1024 * sum(map(int, kibibytes))
    return 0
