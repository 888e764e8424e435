"""index.toml names a test for all that is public, so a new name fails here until it has one."""

import argparse
import ast
import importlib
import inspect
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
from starlette.routing import Route

import seamline
from seamline.cli.main import COMMANDS
from seamline.cli.options import add_engine_arguments
from seamline.engine.requests.parser import OPTIONS
from seamline.engine.requests.sampling_params import _checks
from tests.planning.families import CONFIGS, folder_with
from tests.system.interface.scores import start
from tests.system.interface.test_http import client_of

INDEX = tomllib.loads(Path(__file__).with_name("index.toml").read_text())


def listed(section):
    """`"a, b x|y"` stands for `a`, `b x` and `b y`."""
    parts = (name.rpartition(" ") for key in INDEX[section] for name in key.split(", "))
    return {before + space + value for before, space, values in parts for value in values.split("|")}


def flags_from(add_arguments):
    """Those that --help shows. A flag with choices counts once for each."""
    add_arguments(parser := argparse.ArgumentParser(add_help=False))
    shown = [action for action in parser._actions if action.option_strings and action.help != argparse.SUPPRESS]
    return {f"{action.option_strings[0]} {choice}".strip() for action in shown for choice in action.choices or [""]}


def commands(_):
    shared = flags_from(add_engine_arguments)
    modules = {name: importlib.import_module(f"seamline.cli.{name}") for name in COMMANDS}
    own = {f"{name} {flag}" for name, module in modules.items() for flag in flags_from(module.add_arguments) - shared}
    return {*COMMANDS, *own}


def python(_):
    arguments = inspect.signature(seamline.Engine.generate).parameters.keys() - {"self", "options"}
    methods = {f"{name}()" for name in dir(seamline.Engine) if not name.startswith("_")}
    return {*seamline.__all__, *methods, *arguments, *OPTIONS}


def routes(folder):
    def walk(router):
        for route in router.routes:
            yield from [route] if isinstance(route, Route) else walk(route.original_router)

    with start(folder_with(CONFIGS["llama"], folder), load_format="dummy") as engine:
        return {
            f"{method} {route.path}" for route in walk(client_of(engine).app) for method in route.methods - {"HEAD"}
        }


DEFINED = {
    "commands": commands,
    "flags": lambda _: flags_from(add_engine_arguments),
    "python": python,
    "sampling": lambda _: set(_checks(vocabulary=1)),
    "routes": routes,
}


@pytest.mark.parametrize("section", DEFINED)
def test_the_index_has_the_names_that_the_product_defines(section, tmp_path):
    assert listed(section) == DEFINED[section](tmp_path)


def test_each_entry_names_tests_that_exist_once_and_run_by_default():
    found = defaultdict(list)
    for file in Path(__file__).parents[2].rglob("test_*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                swept = any(ast.unparse(mark).split(".")[-1] == "sweep" for mark in node.decorator_list)
                found[node.name] += [] if swept else [file]
    entries = {key: tests for section in INDEX.values() for key, tests in section.items()}
    assert [key for key, tests in entries.items() if not tests] == []
    assert {test for tests in entries.values() for test in tests if len(found[f"test_{test}"]) != 1} == set()
