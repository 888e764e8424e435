"""`seamline serve`: the HTTP server."""

import argparse
import gc
from dataclasses import asdict, fields

from seamline.cli.follower import follow_unless_first
from seamline.cli.options import add_engine_arguments, add_fields, flags_from, model_from
from seamline.cli.plan_report import report_on
from seamline.cli.sglang_flags import add_sglang_flags
from seamline.engine.cluster.exit_status import Command, current_command
from seamline.engine.engine import Engine
from seamline.server.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, json=False)
    add_fields(parser.add_argument_group("server"), Options)
    add_sglang_flags(parser)


def run(args: argparse.Namespace) -> int:
    options = Options(**{entry.name: getattr(args, entry.name) for entry in fields(Options) if entry.name in args})
    model = model_from(args)
    command = current_command.get() or Command()
    command.drains = True
    follow_unless_first(args)
    # These take a second to import, which --help and a mistyped flag should not wait for.
    from seamline.server.app import create_app
    from seamline.server.lifecycle import Server, reserve, url_of
    from seamline.server.service import Service

    with reserve(options) as listener:
        with Engine.starting(model, **flags_from(args)) as engine:  # a bad template or name is refused at once
            plan = asdict(report_on(engine.deployment.plan, [], engine.deployment.notes))
            del plan["memory_per_rank"]  # `seamline plan` predicts it for hardware that it is told of
            service = Service(engine, options)
            app = create_app(service, plan)
        with engine:
            engine.warm_up()
            gc.freeze()  # a full collection of all that is loaded by now would pause every stream
            greeting = f"Serving {service.model_name} at {url_of(listener)}"
            Server(app, engine, options, greeting, command.stop_asked).run([listener])
    return 0
