"""A timeline of all ranks' steps, branches and exchanges, as the Trace Event JSON that Perfetto opens.

Ranks share one file, and one clock. After each step a rank locks the file and writes its events over the closing
bracket, so the file is whole at any time, however the engine ends.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from seamline.errors import InputError
from seamline.executor.descriptor import StepDescriptor
from seamline.executor.runner import Answers, RunStep
from seamline.executor.stage import LoadedStage, Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows, Unfinalized
from seamline.kernels.program import Op
from seamline.planning.layout import Batch
from seamline.planning.plan import Plan
from seamline.transport.interface import LANES, Route, Transfer, Transport

MOST_BYTES = 256 << 20  # later steps are left out
_OPENING, _CLOSING = b'{"traceEvents":[\n{"ph":"M","name":"seamline","pid":0}', b"\n]}\n"
_STEPS, _BRANCHES, _EXCHANGES = 1, 2, 2 + LANES  # the first track of each; a lane adds its number


def start_timeline(name: str) -> str:
    """Begin an empty timeline. Returns its full path, which holds for ranks in any folder."""
    path = Path(name).expanduser().absolute()
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"--trace {name} is not a regular file. Give a name such as trace.json.")
        if path.exists():
            with path.open("rb") as file:
                if not _OPENING.startswith(file.read(len(_OPENING))):
                    raise InputError(f"--trace would overwrite {name}, which is not a timeline. Give another name.")
        path.write_bytes(_OPENING + _CLOSING)
    except OSError as error:
        raise InputError(
            f"--trace cannot write {name}: {error.strerror}. Give a file in a folder that is yours."
        ) from None
    return str(path)


class Timeline:
    """One rank's part. It reads the clock from Python, so a step gets a little slower."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path = path
        self._events: list[dict[str, Any]] = []
        self._tracks: set[int] = set()
        with self._locked() as file:
            self._process = file.tell()  # unlike its number, this is the rank's alone among replicas too
            self._describe("process_name", 0, name=f"rank {rank}, process {os.getpid()}")
            self._describe("process_sort_index", 0, sort_index=rank)
            self._append(file)

    def around_stages(self, plan: Plan, loaded: Mapping[int, LoadedStage]) -> dict[int, LoadedStage]:
        timed = {}
        for index, stage in loaded.items():
            shards = zip(plan.stages[Batch.WHOLE][index].declaration.branches, stage.shards, strict=True)
            timed[index] = replace(stage, shards=tuple(self._around_shard(each.name, shard) for each, shard in shards))
        return timed

    def around_transport(self, transport: Transport) -> Transport:
        return cast(Transport, _Timed(transport, self._around_transfer))

    def around_steps(self, run: RunStep) -> RunStep:
        def timed(descriptor: StepDescriptor) -> Generator[None, None, Answers]:
            rows = [sum(len(segment.tokens) for segment in segments) for segments in descriptor.groups]
            requests = sum(map(len, descriptor.groups))
            name = "prefill" if sum(rows) > requests else "decode"
            begin, end = self._marks(_STEPS, name, requests=requests, rows=rows)
            begin()
            answers = yield from run(descriptor)
            end()
            self._write()
            return answers

        return timed

    def _marks(self, track: int, name: str, **details: object) -> tuple[Op, Op]:
        """Two ops, between which one slice lies."""
        if track not in self._tracks:
            self._tracks.add(track)
            kind, lane = divmod(track - _BRANCHES, LANES)
            title = "steps" if track == _STEPS else f"{('branches', 'exchanges')[kind]}, lane {lane}"
            self._describe("thread_name", track, name=title)
        event = {"ph": "X", "name": name, "pid": self._process, "tid": track, "args": details}
        began = 0

        def begin() -> None:
            nonlocal began
            began = time.monotonic_ns()

        def end() -> None:
            self._events.append(event | {"ts": began / 1e3, "dur": (time.monotonic_ns() - began) / 1e3})

        return begin, end

    def _around_shard(self, name: str, shard: Shard) -> Shard:
        def run(x: Rows, tracer: Tracer) -> Rows | Unfinalized:
            begin, end = self._marks(_BRANCHES + tracer.lane.number, name, stage=tracer.stage)
            tracer.ops.append(begin)
            output = shard.run(x, tracer)
            tracer.ops.append(end)
            return output

        return replace(shard, run=run)

    def _around_transfer(self, route: Route, transfer: Transfer) -> Transfer:
        stage, _, name = route.label.partition(": ")
        begin, end = self._marks(_EXCHANGES + route.lane, name, stage=stage, ranks=route.ranks)

        def start() -> bool | None:
            begin()
            return transfer.start()

        def wait() -> bool | None:
            return False if transfer.wait() is False else end()

        return Transfer(start, wait)

    def _write(self) -> None:
        # A full disk or a removed folder ends the timeline, and must not end the engine.
        with suppress(OSError), self._locked() as file:
            if file.tell() < MOST_BYTES:
                self._append(file)
        self._events.clear()

    def _describe(self, what: str, track: int, **details: object) -> None:
        self._events.append({"ph": "M", "name": what, "pid": self._process, "tid": track, "args": details})

    def _append(self, file: BinaryIO) -> None:
        lines = "".join(",\n" + json.dumps(event, separators=(",", ":")) for event in self._events)
        file.write(lines.encode() + _CLOSING)
        self._events.clear()

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The file, placed at its closing bracket. On another host, or if it has been moved away, a new one."""
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) < len(_OPENING):
                file.seek(0)
                file.write(_OPENING + _CLOSING)
            file.seek(-len(_CLOSING), os.SEEK_END)
            yield file


class _Timed:
    """Stands in for a transport. Whichever of its methods returns a transfer takes a route first."""

    def __init__(self, transport: Transport, around: Callable[[Route, Transfer], Transfer]) -> None:
        self._transport, self._around = transport, around

    def __getattr__(self, name: str) -> Callable[..., object]:
        def call(*arguments: Any) -> object:
            result = getattr(self._transport, name)(*arguments)
            return self._around(arguments[0], result) if isinstance(result, Transfer) else result

        return call
