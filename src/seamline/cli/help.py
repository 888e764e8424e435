"""Lays out a command's --help: a short usage line, examples, the common flags, and only then all the others."""

import argparse
import textwrap
from collections.abc import Sequence


def add_examples(parser: argparse.ArgumentParser, usage: str, examples: str) -> None:
    """`usage` follows the command's name, in place of argparse's list of every flag."""
    parser.usage = f"%(prog)s {usage}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    indented = textwrap.indent(textwrap.dedent(examples).strip(), "  ")
    parser.description = f"{parser.description or ''}\n\nexamples:\n{indented}"


def list_first(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    """Move these flags, which the parser has by now, into a section that follows the positional arguments."""
    common = parser.add_argument_group("common flags")
    for flag in flags:
        action = parser._option_string_actions[flag]
        for section in parser._action_groups:
            if action in section._group_actions:
                section._group_actions.remove(action)
        common._group_actions.append(action)
    parser._action_groups.remove(common)
    parser._action_groups.insert(1, common)
