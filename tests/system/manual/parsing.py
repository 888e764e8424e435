"""Checks of a command that do not run it."""

import argparse
import importlib
import re
import shlex
import subprocess
import sys
from unittest import mock

from packaging.requirements import Requirement

from seamline.cli.main import COMMANDS, main
from tests.system.install.tools import PYPROJECT
from tests.system.manual.pages import ROOT

STOP_AFTER_PARSING = """
import argparse, runpy, sys

def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
    parse(parser)
    sys.exit()

argparse.ArgumentParser.parse_args = parse_and_stop
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def check(command):
    """Seamline's flags parse, a target exists, and pip is not sent to an index for a package that is on none."""
    match shlex.split(re.split(r" [>|] ", command)[0]):
        case ["seamline" | ".venv/bin/seamline", *arguments]:
            _parse_seamline(arguments)
        case ["torchrun", *arguments]:
            _parse_seamline(arguments[arguments.index("-m") + 2 :])
        case ["make", *arguments]:
            targets = re.findall(r"^([a-z0-9-]+):.*## ", _makefiles(), re.M)
            for argument in arguments:
                name, assigns, _ = argument.partition("=")
                assert f"$({name})" in _makefiles() if assigns else name in targets, command
        case ["pip", "install", *wanted]:
            for each in wanted:
                assert not each.startswith("seamline"), f"Seamline is not on PyPI: {command}"
                if each.startswith(".["):
                    assert Requirement(f"x{each[1:]}").extras <= set(PYPROJECT["project"]["optional-dependencies"])


def check_fragment(span):
    """Prose may name a command's flags without the values and the other arguments that it needs."""
    match span.split():
        case ["seamline", name, *words] if name in COMMANDS:
            _module(name).add_arguments(parser := argparse.ArgumentParser())
            assert {word for word in words if word.startswith("--")} <= set(parser._option_string_actions), span
        case ["seamline", name, *_]:
            assert name in ("COMMAND", "--help", "--version"), span
        case _:
            check(span)


def check_scripts(command):
    """Parse the flags of each `python -m` that a command or a target would run, and count them."""
    lines = command
    if command.startswith("make "):
        dry = command.replace("make", "make --dry-run --assume-old=install --assume-old=peers", 1)
        lines = subprocess.run(dry, shell=True, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    scripts = re.findall(r"^\S*python -m ((?:benchmarks|tests)\S*(?: \S+)* -.*|benchmarks .+)", lines, re.M)
    for script in scripts:
        subprocess.run([sys.executable, "-c", STOP_AFTER_PARSING, *shlex.split(script)], cwd=ROOT, check=True)
    return len(scripts)


def _makefiles():
    return "".join(file.read_text() for file in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))


def _module(command):
    return importlib.import_module(f"seamline.cli.{command}")


def _parse_seamline(arguments):
    assert arguments[0] in COMMANDS, arguments
    with mock.patch.object(_module(arguments[0]), "run", return_value=0):
        assert main(arguments) == 0, arguments
