"""`seamline plan`: prints a layout's proved plan and the memory of each rank. It reads only config.json."""

import argparse
import json
from dataclasses import asdict

from seamline.advice.plan_cost import cost_plan
from seamline.advice.serving import Candidate
from seamline.cli.costing import add_costing_arguments, layout_from, search_spec_from, write_page
from seamline.cli.options import add_engine_arguments, hide_flags
from seamline.cli.pages.plan import plan_page
from seamline.cli.plan_report import as_text, report_on
from seamline.planning.checker import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    hide_flags(parser, "--auto-layout")
    add_costing_arguments(parser, html="Also draw the plan, with its memory and time for this hardware and workload.")


def run(args: argparse.Namespace) -> int:
    layout = layout_from(args)
    spec = search_spec_from(args)
    question = spec.question
    decoder = question.shard_sizes.decoder
    plan = decoder.plan(layout, question.numerics)
    check(plan)
    candidate = Candidate(cost_plan(question.shard_sizes, plan), question.hardware, question.limits)
    report = report_on(plan, candidate.footprints, [*decoder.idle_flags(layout, question.numerics), *spec.notes])
    if args.html:
        write_page(args.html, plan_page(spec.settings.model_path, report, candidate, question))
    print(json.dumps(asdict(report)) if args.json else as_text(report))
    return 0
