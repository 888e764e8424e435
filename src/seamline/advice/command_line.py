"""Writes settings back as the flags of a command line."""

from typing import Any

from seamline.flags import flag_fields, flag_name
from seamline.planning.layout import Layout
from seamline.planning.numerics import Numerics


def flags_of(settings: Any) -> list[str]:
    """The flags of a dataclass, such as a layout, that differ from their defaults."""
    words = []
    for entry in flag_fields(settings):
        value = getattr(settings, entry.name)
        if value == entry.default:
            continue
        words.append(flag_name(entry.name))
        if isinstance(value, tuple):
            words += map(str, value)
        elif value is not True:
            words.append(str(value))
    return words


def plan_flags(layout: Layout, numerics: Numerics) -> list[str]:
    """The flags that shape a plan."""
    words = flags_of(layout)
    if numerics.gather_dtype != "auto":
        words += ["--gather-dtype", numerics.gather_dtype]
    if numerics.exact:
        words.append("--exact")
    return words
