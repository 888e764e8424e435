"""Run the benchmark, whole or in parts, on a machine that is doing nothing else.

parts:
  machine    memory bandwidth and multiply-add ceilings
  peers      Seamline beside llama.cpp and vLLM
  layouts    exact mode, 2 ranks and 8 ranks, beside one rank
  quantised  int8, int4 and a Q4_K_M file, beside llama.cpp's Q8_0 and Q4_K_M
  fp8        FP8 weights beside 16-bit ones
  large      ten times the size, beside llama.cpp
  neighbour  decode beside one busy process, on the first core and on the last
  overtaking a short request just after a long prompt, and after one with 256 samples
  all-reduce shared memory beside Gloo
  profile    where a step's time goes
  quality    KL divergence from float32
  start      time from the command to its first token
  footprint  peak memory, and CPU time while idle
  report     print all results so far as Markdown, and draw the chart
  tune       try the peers' settings and add to tuning/ISA.json (only if named; delete that file on a new machine)
"""

import argparse
import logging
import sys
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.contenders import CHOICES, CONTENDERS, ROOT
from benchmarks.footprint import measure_footprint, measure_start
from benchmarks.machine import measure_all_reduce, measure_machine
from benchmarks.profile import measure_profile
from benchmarks.quality import measure_quality
from benchmarks.report import report
from benchmarks.results import Results
from benchmarks.sharing import measure_busy_neighbour, measure_short_behind_long
from benchmarks.speed import HEATS, run_heat
from benchmarks.targets import targets
from benchmarks.tune import tune
from benchmarks.workloads import MODELS, USUAL, WORKLOADS, Model
from seamline.errors import InputError

PARTS = (
    "machine",
    *HEATS,
    "neighbour",
    "overtaking",
    "all-reduce",
    "profile",
    "quality",
    "start",
    "footprint",
    "report",
)


def main() -> int:
    args = _parse()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    results = Results(args.results)
    for part in args.parts:
        if part == "machine":
            measure_machine(results)
        elif part == "all-reduce":
            measure_all_reduce(results)
        elif part == "report":
            print(text := report(results))
            args.results.parent.mkdir(parents=True, exist_ok=True)
            args.results.with_suffix(".md").write_text(text)
            if drawing := chart(results):
                args.chart.parent.mkdir(parents=True, exist_ok=True)
                args.chart.write_text(drawing)
        else:
            for name in args.models:
                _measure(part, MODELS[name], args, results)
    every = (target for model in MODELS.values() for target in targets(model, results))
    missed = sum(target.met is False for target in every) if "report" in args.parts else 0
    if missed:
        print(f"Targets not met: {missed}.", file=sys.stderr)
    if results.failures:
        print(f"These failed: {', '.join(results.failures)}.", file=sys.stderr)
    return 1 if results.failures or missed else 0


def _measure(part: str, model: Model, args: argparse.Namespace, results: Results) -> None:
    if part in HEATS:
        run_heat(HEATS[part], model, args.engines, args.workloads or WORKLOADS, args.rounds, results)
    elif part == "neighbour":
        measure_busy_neighbour(model, args.engines, args.rounds or model.rounds, results)
    elif part == "overtaking":
        measure_short_behind_long(model, results)
    elif part == "profile":
        measure_profile(model, args.rounds or 3, results)
    elif part == "quality":
        measure_quality(model, args.engines, results)
    elif part == "start":
        measure_start(model, args.rounds or 3, results)
    elif part == "footprint":
        measure_footprint(model, args.engines, results)
    else:
        for driver in (driver for driver in CHOICES if any(CONTENDERS[e].driver == driver for e in args.engines)):
            tune(model, driver, [WORKLOADS[name] for name in args.workloads or USUAL], args.rounds or 2)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help="Default: all but tune.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--engines", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="ENGINE", help="Of %(choices)s."
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, help="Default: 5 on smollm2, 3 on granite, and 1 at the large sizes.")
    parser.add_argument("--results", type=Path, default=ROOT / "build/bench/results.json", help="Added to by each run.")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/speed.svg")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in (*PARTS, "tune")]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)} and tune.")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    return args


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (FileNotFoundError, InputError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
