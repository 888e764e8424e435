"""`seamline advise`: ranks the layouts for a workload on given hardware. It reads only config.json."""

import argparse
import json
from dataclasses import asdict

from seamline.advice.hardware import MOST_ADVISED_RANKS
from seamline.advice.search import Search
from seamline.cli.advice_report import advice_on, as_text
from seamline.cli.costing import STORED_ONLY, add_costing_arguments, search_spec_from, write_page
from seamline.cli.options import add_engine_arguments
from seamline.cli.pages.advice import advice_page
from seamline.engine.preparation.advising import on_its_device
from seamline.errors import InputError
from seamline.flags import one_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "Default: what the layout flags ask for, or else one host; for local, any number that divides the cores."
    parser.add_argument("--ranks", type=int, metavar="N", help=f"How many devices to use. {default}")
    add_costing_arguments(parser, html="Also plot the candidates.")
    add_engine_arguments(parser)
    quantization = parser._option_string_actions["--quantization"]
    quantization.choices = (*(quantization.choices or ()), *STORED_ONLY)
    quantization.help = f"{quantization.help} With {one_of(STORED_ONLY)}, cost a checkpoint that is stored so."


def run(args: argparse.Namespace) -> int:
    if args.ranks is not None and not 1 <= args.ranks <= MOST_ADVISED_RANKS:
        raise InputError(f"--ranks cannot be {args.ranks}. Use a whole number from 1 to {MOST_ADVISED_RANKS}.")
    spec = on_its_device(search_spec_from(args))
    search = Search(spec.question)
    ranked = search.ranked([args.ranks] if args.ranks else spec.rank_counts)
    advice = advice_on(spec, ranked, search.trade_off([estimate.layout for estimate in ranked]))
    if args.html:
        write_page(args.html, advice_page(advice))
    print(json.dumps(asdict(advice)) if args.json else as_text(advice))
    return 0
