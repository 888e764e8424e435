"""The engine's flags on the command line, built from the fields that define them."""

import argparse
from dataclasses import fields
from typing import Any

from seamline.engine.settings import SYNONYMS, Keys, Locations, Settings, engine_flags
from seamline.errors import InputError
from seamline.flags import spelled
from seamline.planning.layout import Layout

_OTHER_CHOICES = {"moe_a2a_backend": ("deepep",)}  # SGLang's spellings, which Settings.from_flags resolves


def add_engine_arguments(parser: argparse.ArgumentParser, *, json: bool = True) -> None:
    """MODEL, --json, and every flag of the layout and the engine."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--model-path", metavar="MODEL", help="The same as MODEL.")
    if json:
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_fields(parser.add_argument_group("layout"), Layout)
    engine = parser.add_argument_group("engine")
    add_fields(engine, Locations)
    add_fields(engine, Settings)
    add_fields(engine, Keys)
    for name, doc in SYNONYMS.items():
        engine.add_argument(spelled(name), action="store_true", default=argparse.SUPPRESS, help=doc)


def hide_flags(parser: argparse.ArgumentParser, *flags: str) -> None:
    """For engine flags that a command refuses with a reason of its own. Neither --help nor a hint offers them."""
    for flag in flags:
        parser._option_string_actions[flag].help = argparse.SUPPRESS


def shown_in_help(parser: argparse.ArgumentParser) -> list[str]:
    return [flag for action in parser._actions if action.help != argparse.SUPPRESS for flag in action.option_strings]


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings.from_flags(model_from(args), **flags_from(args))


def model_from(args: argparse.Namespace) -> str:
    named: set[str] = {args.model, args.model_path} - {None}
    if not named:
        raise InputError("No model is named. Give a hub id or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    if len(named) > 1:
        raise InputError(f"MODEL is {args.model}, but --model-path is {args.model_path}. Give one of them.")
    return named.pop()


def flags_from(args: argparse.Namespace) -> dict[str, Any]:
    """Only the flags that were given, as `Engine(...)` takes them."""
    return {name: getattr(args, name) for name in engine_flags() if hasattr(args, name)}


def number_or_word(word: str) -> int | str:
    """The type of a list of numbers. A word is left for `settle_lists`."""
    try:
        return int(word)
    except ValueError:
        return word


def settle_lists(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """A flag that takes a list also swallows a MODEL that follows it. Take that back, and refuse other strays."""
    for action in parser._actions:
        if action.nargs != "+" or not (items := getattr(args, action.dest, None)):
            continue
        numbers, last = action.type is number_or_word, items[-1]
        unnamed = args.model is None and args.model_path is None
        if unnamed and len(items) > 1 and isinstance(last, str) and (numbers or "=" not in last):
            args.model = items.pop()
        if numbers and (words := [item for item in items if isinstance(item, str)]):
            parser.error(f"{words[0]!r} in {action.option_strings[0]} is no number. Put spaces between them")


def add_fields(group: argparse._ArgumentGroup, owner: type[Any]) -> None:
    """A flag for each field that `flag` made. One that is not given is absent from the parsed arguments."""
    for entry in fields(owner):
        if "doc" not in entry.metadata:
            continue
        doc, kind, choices = (entry.metadata[key] for key in ("doc", "kind", "choices"))
        form: dict[str, Any]
        if kind is bool:
            form = {"action": "store_true"}
        elif choices:
            form = {"choices": choices + _OTHER_CHOICES.get(entry.name, ())}
        else:
            form = {"type": kind, "metavar": "TEXT" if kind is str else "N"}
        if isinstance(entry.default, tuple):
            # Numbers count by their places, so a second list replaces the first. Names add up.
            form |= {"nargs": "+", "type": number_or_word} if kind is int else {"nargs": "+", "action": "extend"}
        elif kind is not bool and entry.default is not None:
            doc += f" Default: {entry.default}."
        group.add_argument(spelled(entry.name), default=argparse.SUPPRESS, help=doc.replace("%", "%%"), **form)
