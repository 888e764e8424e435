"""Settings as a command line."""

from dataclasses import fields
from typing import Any

from seamline.flags import spelled
from seamline.planning.layout import Layout
from seamline.planning.numerics import Numerics


def flags_of(settings: Any) -> list[str]:
    """The shortest command line that gives the flags of a dataclass, such as a layout."""
    words = []
    for entry in fields(settings):
        if "doc" in entry.metadata and (value := getattr(settings, entry.name)) != entry.default:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [spelled(entry.name), *map(str, values)]
    return words


def plan_flags(layout: Layout, numerics: Numerics) -> list[str]:
    """The flags that shape a plan."""
    words = flags_of(layout)
    if numerics.gather_dtype != "auto":
        words += ["--gather-dtype", numerics.gather_dtype]
    if numerics.exact:
        words.append("--exact")
    return words
