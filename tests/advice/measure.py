"""`make measure-costs`: holds `advise --hardware local` against both real models on one and two ranks.

A shared machine's bandwidth drifts within a minute, so predictions and measurements take turns, and medians are kept.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import seamline
from seamline.cli.peak_memory import PeakMemory
from tests.support.families import GRANITE, SMOLLM2

PROMPT, NEW_TOKENS, ROUNDS = list(range(100, 228)), 64, 3
MAX_TIME_ERROR, MAX_MEMORY_ERROR = 0.2, 0.1


def predict(model, ranks):
    """Milliseconds for each token and to the first, and megabytes."""
    flags = ["--tp-size", str(ranks)]
    workload = f"--hardware local --input-len {len(PROMPT)} --output-len {NEW_TOKENS} --concurrency 1 --json"
    command = [sys.executable, "-m", "seamline", "advise", model, *flags, *workload.split()]
    layouts = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["layouts"]
    choice = next(choice for choice in layouts if choice["flags"] == flags)
    return choice["tpot_ms"], choice["ttft_ms"], ranks * choice["bytes_per_rank"] / 1e6


def time_request(engine):
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    start = time.perf_counter()
    first, *_, last = (time.perf_counter() for _ in engine.generate(None, sampling, PROMPT, stream=True))
    return 1e3 * (last - first) / (NEW_TOKENS - 1), 1e3 * (first - start)


def compare(model, ranks):
    """Each of `predict`'s figures, beside its measured value."""
    memory = PeakMemory()
    with memory.watching():
        engine = seamline.Engine(model, tp_size=ranks, disable_radix_cache=True)
        time_request(engine)
    with engine:
        predicted, measured = [], []
        for _ in range(ROUNDS):
            predicted.append(predict(model, ranks))
            measured.append((*time_request(engine), memory.bytes / 1e6))
    return list(zip(medians_of(predicted), medians_of(measured), strict=True))


def medians_of(rounds):
    return [median(figures) for figures in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM2, GRANITE])
    missed = False
    print("| Model | Ranks | Time per token, ms | Time to first token, ms | Memory, MB |")
    for model in parser.parse_args().models:
        for ranks in (1, 2):
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:  # so that no earlier engine's memory counts
                pairs = fresh.submit(compare, model, ranks).result()
            cells = (
                f"{predicted:,.1f} / {measured:,.1f} ({predicted / measured - 1:+.0%})" for predicted, measured in pairs
            )
            print(f"| {model} | {ranks} | {' | '.join(cells)} |", flush=True)
            tpot_error, _, memory_error = (abs(predicted / measured - 1) for predicted, measured in pairs)
            missed |= tpot_error > MAX_TIME_ERROR or memory_error > MAX_MEMORY_ERROR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
