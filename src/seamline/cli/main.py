"""The `seamline` command: picks a command's module, runs it, and turns each way of failing into an exit status."""

import argparse
import importlib
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from seamline.cli.options import settle_lists, shown_in_help
from seamline.engine.cluster.exit_status import as_command
from seamline.errors import EngineError, InputError
from seamline.flag_hints import refusal

# Each is a module here with `add_arguments(parser)` and `run(args) -> int`, imported only when it is chosen.
COMMANDS = {
    "generate": "Stream a completion, or complete a file of prompts.",
    "serve": "Serve the OpenAI and SGLang routes over HTTP.",
    "bench": "Measure time to first token, decode speed, throughput and peak memory.",
    "plan": "Print each boundary's steps, and the memory of each rank.",
    "check": "Prove a layout's plan, or every layout's.",
    "advise": "Rank the layouts for a workload on given hardware.",
    "compare": "Run a layout beside one rank, and name the first stage that diverges.",
}


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="seamline: %(message)s")
    try:
        with as_command() as command:
            command.status = _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()  # so that a closed pipe is met here, not while the interpreter exits
        return command.status
    except InputError as error:
        return _fail(error, 2)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (EngineError, OSError) as error:
        return _fail(error, 1)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _fail(f"{type(error).__name__}: {error}. This is a bug; PYTHONDEVMODE=1 shows where.", 1)


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="seamline", description="Any model, on any layout, with the same answer.")
    parser.add_argument("--version", action="store_true", help="Print the version.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    parsers = {name: commands.add_parser(name, help=doc, description=doc) for name, doc in COMMANDS.items()}
    if argv and argv[0] in COMMANDS:
        command = importlib.import_module(f"seamline.cli.{argv[0]}")
        command.add_arguments(parsers[argv[0]])
        args = parsers[argv[0]].parse_strictly(argv[1:])
        settle_lists(parsers[argv[0]], args)
        return int(command.run(args))
    if parser.parse_strictly(argv).version:
        print(f"seamline {version('seamline')}")
        return 0
    parser.print_help(sys.stderr)
    return 2


class _Parser(argparse.ArgumentParser):
    """Says what is wrong in one line, where argparse would first print the usage of some fifty flags."""

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^(ambiguous option: [^=]*)=.* could match", r"\1 could match", message)  # it may be a key
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_strictly(self, argv: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv)
        for word in unknown:
            if re.match(r"--?[a-zA-Z]", word):
                raise InputError(refusal(word.partition("=")[0], shown_in_help(self), self.prog))
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag (text with spaces needs quotes)")
        return args


def _fail(cause: object, status: int) -> int:
    print(f"seamline: error: {cause}", file=sys.stderr)
    return status
