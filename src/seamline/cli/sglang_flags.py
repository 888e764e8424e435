"""Lets a launch line of SGLang carry over: its other names for our flags, and its switches that change nothing."""

import argparse
import logging
from typing import Any

from seamline.flag_hints import ALIASES, NEEDLESS

logger = logging.getLogger("seamline")


def add_sglang_flags(parser: argparse.ArgumentParser) -> None:
    """Call it last. None of these shows in --help."""
    actions = parser._option_string_actions
    actions |= {alias: actions[name] for alias, name in ALIASES.items()}
    for name in NEEDLESS:
        parser.add_argument(name, action=_Needless, nargs=0, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


class _Needless(argparse.Action):
    def __call__(self, *given: Any, **named: Any) -> None:
        (name,) = self.option_strings
        logger.warning("%s changes nothing, since %s.", name, NEEDLESS[name])
