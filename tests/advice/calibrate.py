"""`make calibrate PUBLISHED=FOLDER`: fits the GPU constants to published runs, and tests them on models left out.

FOLDER holds gpu_runs.csv, and configs/MODEL/config.json for each model in it.
docs/internals/cost-model.md describes the columns.
"""

import argparse
import csv
import functools
import io
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from seamline.advice.hardware import Hardware, load_hardware
from seamline.advice.plan_cost import PlanCost, cost_plan
from seamline.advice.serving import Candidate
from seamline.advice.workload import SchedulerLimits, Workload
from seamline.checkpoint.files import read_text
from seamline.engine.preparation.layout_search_spec import search_spec
from seamline.planning.layout import Layout

START = {  # round guesses, so that a fit owes nothing to the model that it leaves out
    "memory_efficiency": 0.8,
    "arithmetic_efficiency": 0.6,
    "link_efficiency": 0.6,
    "kernel_us": 5.0,
    "link_us": 5.0,
    "step_us": 500.0,
    "request_us": 20.0,
    "imbalance": 0.5,
    "burst": 0.5,
}
MAX_LOGS = np.log([np.inf if name.endswith("_us") else 1 for name in START])
TTFT_WEIGHT = 0.2  # a first token depends on how the client and the scheduler form bursts, which the runs do not say
ITERATIONS = 5
REGULARIZATION = (
    0.03  # towards START, which decides what the runs cannot tell apart, such as two latencies of each layer
)
MAX_TPOT_ERROR = 0.25


@dataclass(frozen=True)
class Run:
    model: str
    setting: tuple[object, ...]  # all that two runs must share for their layouts to be compared
    plan_cost: PlanCost
    hardware: Hardware
    workload: Workload
    measured: tuple[float, float]  # milliseconds for each token, and to the first


def read_runs(folder):
    @functools.cache
    def plan_cost_of(model, weights, tp_size, ep_size):
        stored_format = "bfloat16" if weights == "bf16" else weights
        spec = search_spec(folder / "configs" / model, {"dtype": "bfloat16"}, "h100", {}, stored_format)
        shard_sizes = spec.problem.shard_sizes
        return cost_plan(shard_sizes, shard_sizes.decoder.plan(Layout(tp_size=tp_size, ep_size=ep_size)))

    hardware_named = functools.cache(load_hardware)
    runs = []
    for row in csv.DictReader(io.StringIO(read_text(folder / "gpu_runs.csv"))):
        workload = Workload(int(row["input_len"]), int(row["output_len"]), int(row["concurrency"]))
        run = Run(
            model=row["model"],
            setting=(row["model"], row["hardware"], row["engine"], row["weights"], workload),
            plan_cost=plan_cost_of(row["model"], row["weights"], int(row["tp_size"]), int(row["ep_size"])),
            hardware=hardware_named(row["hardware"]),
            workload=workload,
            measured=(float(row["tpot_ms"]), float(row["ttft_ms"])),
        )
        runs.append(run)
    return runs


def predict(runs, constants):
    """[runs, 2], as `Run.measured`."""
    candidates, predicted = {}, []
    for run in runs:
        key = id(run.plan_cost), run.hardware.name
        if key not in candidates:
            hardware = replace(run.hardware, **constants)
            candidates[key] = Candidate(run.plan_cost, hardware, SchedulerLimits(), other_engine=True)
        estimate = candidates[key].estimate(run.workload)
        predicted.append((estimate.tpot_ms, estimate.ttft_ms))
    return np.array(predicted)


def fit(runs):
    """Least absolute error of the logarithms, each model counting alike: damped Gauss-Newton, reweighted each time."""
    measured, models = np.log([run.measured for run in runs]), [run.model for run in runs]
    weights = np.outer([1 / models.count(model) for model in models], [1, TTFT_WEIGHT]).ravel()

    def errors(logs):
        return (np.log(predict(runs, dict(zip(START, np.exp(logs).tolist(), strict=True)))) - measured).ravel()

    start = np.log(list(START.values()))
    logs, nudge = start, -0.1
    for _ in range(ITERATIONS):
        error = errors(logs)
        slopes = np.stack([(errors(logs + nudge * unit) - error) / nudge for unit in np.eye(len(logs))], axis=1)
        weighted = slopes.T * weights / np.maximum(np.abs(error), 0.05)
        update = np.linalg.solve(
            weighted @ slopes + REGULARIZATION * np.eye(len(logs)), REGULARIZATION * (start - logs) - weighted @ error
        )
        logs = np.minimum(logs + update.clip(-0.7, 0.7), MAX_LOGS)
    return {name: float(f"{value:.2g}") for name, value in zip(START, np.exp(logs), strict=True)}


def right_picks(runs, predicted, same_ranks):
    """For each pair of runs that differ only in layout, whether the one with less time per token is predicted so."""
    by_setting = defaultdict(list)
    for run, (predicted_tpot, _) in zip(runs, predicted, strict=True):
        by_setting[run.setting].append((run, predicted_tpot))
    picks = []
    for comparable in by_setting.values():
        for (first, first_tpot), (second, second_tpot) in combinations(comparable, 2):
            first_layout, second_layout = first.plan_cost.layout, second.plan_cost.layout
            if first_layout == second_layout or (same_ranks and first_layout.ranks != second_layout.ranks):
                continue
            first_is_faster = first.measured[0] < second.measured[0]
            picks.append(first_is_faster == (first_tpot < second_tpot))
    return picks


def report(name, runs, constants):
    """Print a row of the table, and return the mean error in time per token."""
    predicted = predict(runs, constants)
    errors = np.abs(predicted / [run.measured for run in runs] - 1)
    tpot_error, ttft_error = errors.mean(axis=0)
    cells = [name, str(len(runs)), f"{tpot_error:.1%}", f"{ttft_error:.0%}", f"{np.median(errors[:, 1]):.0%}"]
    for same_ranks in (False, True):
        picks = right_picks(runs, predicted, same_ranks)
        cells.append(f"{sum(picks)} of {len(picks)}")
    print("|", " | ".join(cells), "|", flush=True)
    return tpot_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    runs = read_runs(parser.parse_args().folder)
    print("| Left out | Runs | Time per token | First token | Its median | Better of two | On equal ranks |")
    worst = 0
    for model in sorted({run.model for run in runs}):
        constants = fit([run for run in runs if run.model != model])
        worst = max(worst, report(model, [run for run in runs if run.model == model], constants))
    report("None: the constants as they are shipped", runs, {})
    print("\nFitted to all runs, for gpu_constants.toml:", *(f"{k} = {v}" for k, v in fit(runs).items()), sep="\n")
    return int(worst > MAX_TPOT_ERROR)


if __name__ == "__main__":
    sys.exit(main())
