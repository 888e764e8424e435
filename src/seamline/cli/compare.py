"""`seamline compare`: runs a layout beside one rank, and names the first stage that diverges."""

import argparse
import json
import logging
import sys

from seamline.cli.options import add_engine_arguments, flags_from, hide_flags, model_from
from seamline.engine.comparison import compare
from seamline.engine.supervision.launch import settings_for
from seamline.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    hide_flags(parser, "--nnodes", "--node-rank", "--dist-init-addr", "--cluster-key")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="How far a row may differ, relative to its largest value. "
        "Default: 0 with --exact, 0.001 in float32, and 0.1 where anything is rounded to a narrower type.",
    )


def run(args: argparse.Namespace) -> int:
    settings = settings_for(model_from(args), flags_from(args))
    if settings.nnodes > 1:
        raise InputError("`seamline compare` runs on one host, since one rank must hold the model. Leave out --nnodes.")
    if args.tolerance is not None and not args.tolerance >= 0:
        raise InputError(f"--tolerance cannot be {args.tolerance}. Use a number, at least 0.")
    if settings.speculative_algorithm:
        logging.getLogger("seamline").warning("The draft is left out, since it changes no answer.")
    result = compare(settings, args.tolerance, settings.random_seed or 0)
    stage = result.first_diverging_stage
    if args.json:
        report = {
            "max_logprob_difference": _finite(result.max_logprob_difference),
            "first_diverging_stage": stage,
            "tolerance": _finite(result.tolerance),
            "stages": {name: _finite(difference) for name, difference in result.stage_differences},
        }
        print(json.dumps(report))
    else:
        print(f"Logprobs differ from one rank's by at most {result.max_logprob_difference:.2g}.")
        differences = dict(result.stage_differences)
        if stage:
            print(f"The first stage to diverge is {stage}: by {differences[stage]:.2g}, beyond {result.tolerance:g}.")
        else:
            print(f"No stage diverges: the most is {max(differences.values()):.2g}, within {result.tolerance:g}.")
    return 1 if stage else 0


def _finite(number: float) -> float:
    """JSON has no infinity."""
    return min(number, sys.float_info.max)
