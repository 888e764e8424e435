"""`seamline check`: proves one layout's plan, or every layout's. It reads only config.json."""

import argparse
import json
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import track

from seamline.advice.command_line import plan_flags
from seamline.cli.costing import layout_from
from seamline.cli.options import add_engine_arguments, hide_flags, settings_from
from seamline.cli.wording import plural
from seamline.engine.preparation.model_files import read_config
from seamline.errors import InputError
from seamline.models.registry import describe
from seamline.planning.layout import MOST_RANKS
from seamline.planning.sweep import Setup, Tally, all_layouts, prove_all

DEFAULT_MAX_RANKS = 16
MOST_FAILURES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    hide_flags(parser, "--auto-layout")
    sweep = parser.add_argument_group("sweep")
    sweep.add_argument("--all-layouts", action="store_true", help="Prove every split, with the other flags pairwise.")
    sweep.add_argument(
        "--max-ranks", type=int, metavar="N", help=f"How far --all-layouts goes. Default: {DEFAULT_MAX_RANKS}."
    )


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    layouts = _layouts(args, Setup(layout_from(args), settings.numerics))
    config = read_config(settings)
    decoder = describe(config)
    notes = [*decoder.idle_flags(settings.layout, settings.numerics), *filter(None, [config.unloadable])]
    if settings.speculative_algorithm not in (None, "NGRAM"):
        notes.append("The draft's plan is left out. The engine proves it when it starts.")
    tally = prove_all(decoder.plan, layouts)
    print(json.dumps(_as_json(tally, notes)) if args.json else "\n".join([*notes, *_as_text(tally)]))
    return 1 if tally.failures else 0


def _layouts(args: argparse.Namespace, given: Setup) -> Iterable[Setup]:
    if not args.all_layouts:
        if args.max_ranks is not None:
            raise InputError("--max-ranks bounds --all-layouts. Add that, or give one layout with --tp-size.")
        return [given]
    if flags := plan_flags(*given):
        raise InputError(f"--all-layouts sets every layout flag itself. Leave out {' '.join(flags)}, or --all-layouts.")
    most = DEFAULT_MAX_RANKS if args.max_ranks is None else args.max_ranks
    if not 1 <= most <= MOST_RANKS:
        raise InputError(f"--max-ranks cannot be {most}. Use a whole number from 1 to {MOST_RANKS}.")
    console = Console(stderr=True)
    return track(all_layouts(most), "Proving", console=console, transient=True, disable=not sys.stderr.isatty())


def _as_json(tally: Tally, notes: list[str]) -> dict[str, object]:
    return {
        "layouts": tally.layouts,
        "proved": tally.proved,
        "failed": len(tally.failures),
        "cases": tally.cases,
        "failures": [{"flags": plan_flags(*setup), "error": error} for setup, error in tally.failures],
        "notes": notes,
    }


def _as_text(tally: Tally) -> list[str]:
    shown, rest = tally.failures[:MOST_FAILURES_SHOWN], tally.failures[MOST_FAILURES_SHOWN:]
    lines = [f"Failed on {' '.join(plan_flags(*setup)) or 'one rank'}\n  {error}" for setup, error in shown]
    if rest:
        lines.append(f"{len(rest):,} more failed; --json lists them all.")
    cases = plural(tally.cases, "mix", "mixes")
    return [*lines, f"Proved {tally.proved:,} of {plural(tally.layouts, 'layout')}, for {cases} of batches."]
