"""Tokens a second. The engines of a heat are loaded side by side and take turns, so that noise falls on all alike."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.machine import gauge
from benchmarks.results import Results
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import LARGE, USUAL, WARM_UP, WORKLOADS, Model, Timing, Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Heat:
    """Engines that are compared with each other. All of them at once would not fit in memory."""

    name: str
    engines: tuple[str, ...]
    workloads: tuple[str, ...]
    rounds: int | None = None  # None: the model's
    gauged: bool = False  # memory bandwidth is measured after each round of decode


HEATS = {
    heat.name: heat
    for heat in (
        Heat("peers", ("seamline", "llama.cpp", "vllm"), USUAL, gauged=True),
        Heat("layouts", ("seamline", "seamline-exact", "seamline-tp2", "seamline-tp2-exact", "seamline-tp8"), USUAL),
        Heat(
            "quantised",
            ("seamline-int8", "llama.cpp-q8_0", "seamline-int4", "seamline-q4_k_m", "llama.cpp-q4_k_m"),
            USUAL,
        ),
        Heat("fp8", ("seamline", "seamline-fp8"), USUAL),
        Heat("large", ("seamline", "llama.cpp"), LARGE, rounds=1),
    )
}


def run_heat(
    heat: Heat, model: Model, engines: Collection[str], workloads: Collection[str], rounds: int | None, results: Results
) -> None:
    with ExitStack() as stack:
        lanes = [stack.enter_context(Lane(CONTENDERS[name], model)) for name in heat.engines if name in engines]
        measure = stack.enter_context(gauge()) if heat.gauged else None
        for workload in (WORKLOADS[name] for name in heat.workloads if name in workloads):
            bandwidths = []
            timings: dict[Lane, list[Timing]] = {}
            for lane in lanes:
                if workload.name in lane.contender.workloads:
                    timings[lane] = []
                    lane.start(workload)
                else:
                    lane.close()
            # They load together, and none is timed until all are ready.
            dropped_on_failure = partial(_drop, timings, results, (heat.name, model.name, workload.name))
            for lane in list(timings):
                with dropped_on_failure(lane):
                    lane.warm_up()
            for turn in range(rounds or heat.rounds or model.rounds):
                for lane in list(timings)[:: -1 if turn % 2 else 1]:
                    with dropped_on_failure(lane):
                        timings[lane].append(lane.time(workload))
                if measure and workload.name == "decode":
                    bandwidths.append(measure()["bytes_per_s"])
            if bandwidths:
                results.put(heat.name, model.name, "bandwidth", bytes_per_s=bandwidths)
            for lane, runs in timings.items():
                key = (heat.name, model.name, workload.name, lane.contender.name)
                rates = [workload.rate(timing) for timing in runs]
                results.put(*key, tokens_per_s=rates, timings=list(map(asdict, runs)), **lane.facts())
                log.info("%s: %s tokens/s", " ".join(key), ", ".join(f"{rate:.1f}" for rate in rates))
                if workload.grown_from:  # The next peak of memory must be the next workload's own.
                    lane.close()


@contextmanager
def _drop(timings: dict["Lane", list[Timing]], results: Results, key: tuple[str, ...], lane: "Lane") -> Iterator[None]:
    """An engine that fails leaves this workload, and the others go on."""
    try:
        yield
    except WorkerError as error:
        log.error("%s", error)
        results.fail(*key, lane.contender.name)
        lane.close()
        del timings[lane]


class Lane(ExitStack):
    """One contender's worker, which is started again only when a workload asks for other settings."""

    def __init__(self, contender: Contender, model: Model) -> None:
        super().__init__()
        self.contender = contender
        self._model = model
        self._settings: dict[str, Any] | None = None

    def start(self, workload: Workload) -> None:
        settings = self.contender.settings(self._model, workload)
        if settings != self._settings:
            self.close()
            log.info("Starting %s on %s", self.contender.name, self._model.name)
            self._worker = self.enter_context(Worker(self.contender.driver, self._model, settings))
            self._settings, self._cold = settings, True

    def warm_up(self) -> None:
        if self._cold:
            self._cold = False
            self._worker.wait_until_ready()
            with self._worker.turn():
                self._worker.time(WARM_UP)

    def time(self, workload: Workload) -> Timing:
        with self._worker.turn():
            return self._worker.time(workload)

    def facts(self) -> dict[str, Any]:
        return {"settings": self._settings, "peak_resident_bytes": self._worker.peak_resident_bytes()}

    def close(self) -> None:
        super().close()
        self._settings = None
