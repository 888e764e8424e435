"""Find each peer's best settings by trying them, and keep every trial in tuning/, by instruction set."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from benchmarks.contenders import CHOICES, TUNING, starting_settings
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import WARM_UP, Model, Workload

log = logging.getLogger(__name__)


def tune(model: Model, driver: str, workloads: Sequence[Workload], rounds: int) -> None:
    """Change one setting at a time, then try together the changes that helped."""
    singles = [{name: value} for name, values in CHOICES[driver].items() for value in values[1:]]
    for changes in ({}, *singles):
        trial(model, driver, changes, workloads, rounds)
    for workload in workloads:
        together: dict[str, Any] = {}
        for tried in sorted(_load()[model.name][driver][workload.name], key=lambda tried: tried["tokens_per_s"]):
            if not tried["changes"]:  # Those sorted before the starting point were slower than it.
                together = {}
            elif tried["changes"] in singles:
                together |= tried["changes"]
        if len(together) > 1:
            trial(model, driver, together, [workload], rounds)


def trial(model: Model, driver: str, changes: dict[str, Any], workloads: Sequence[Workload], rounds: int) -> None:
    """Record the best run of each workload, earlier trials included, since noise only ever slows a run.

    Settings that the peer refuses score 0.
    """
    rates = dict.fromkeys(workloads, 0.0)
    try:
        with Worker(driver, model, starting_settings(driver) | changes) as worker:
            worker.wait_until_ready()
            worker.time(WARM_UP)
            for workload in workloads:
                rates[workload] = max(workload.rate(worker.time(workload)) for _ in range(rounds))
    except WorkerError as error:
        if not changes:
            raise
        log.warning("%s", error)
    tuning = _load()
    trials = tuning.setdefault(model.name, {}).setdefault(driver, {})
    for workload, rate in rates.items():
        log.info("%s, %s, %s, %s: %.1f tokens/s", model.name, driver, workload.name, changes, rate)
        tried = trials.setdefault(workload.name, [])
        if not (record := next((record for record in tried if record["changes"] == changes), None)):
            tried.append(record := {"changes": changes, "tokens_per_s": 0.0})
        record["tokens_per_s"] = max(record["tokens_per_s"], round(rate, 1))
    TUNING.write_text(_layout(tuning) + "\n")


def _load() -> dict[str, Any]:
    return json.loads(TUNING.read_text()) if TUNING.exists() else {}


def _layout(node: dict[str, Any] | list[Any], indent: str = "") -> str:
    """JSON with one trial a line."""
    inner = indent + "  "
    if isinstance(node, list):
        return "[\n" + ",\n".join(inner + json.dumps(entry) for entry in node) + f"\n{indent}]"
    return (
        "{\n" + ",\n".join(f'{inner}"{key}": {_layout(child, inner)}' for key, child in node.items()) + f"\n{indent}}}"
    )
