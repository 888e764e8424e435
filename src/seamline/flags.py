"""Flags are dataclass fields, so one definition serves the command line, `Engine(...)` and the docs."""

import os
from collections.abc import Iterable
from dataclasses import field, fields
from typing import Any, TypeVar

from seamline.errors import InputError

T = TypeVar("T")


def flag(default: T, doc: str, *, choices: tuple[str, ...] = (), kind: type | None = None, least: float = 1) -> T:
    """A field that is also a flag. `least` bounds a number.

    `kind` is needed where the default is None, or where it is a tuple: the flag then takes a list of that kind.
    """
    metadata = {"doc": doc, "choices": choices, "kind": kind or type(default), "least": least}
    return field(default=default, metadata=metadata)


def secret_flag(doc: str) -> str | None:
    """A flag for a key. Its value is in no repr and no error, and `shown_flags` leaves it out."""
    return field(default=None, repr=False, metadata={"doc": doc, "choices": (), "kind": str, "least": 1})


def shown_flags(owner: Any) -> dict[str, Any]:
    """The values of an object's flags, without the secrets."""
    return {entry.name: getattr(owner, entry.name) for entry in fields(owner) if "doc" in entry.metadata and entry.repr}


def flag_names(owner: type[Any]) -> list[str]:
    return [entry.name for entry in fields(owner) if "doc" in entry.metadata]


def spelled(name: str) -> str:
    """`tp_size` as the command line spells it."""
    return "--" + name.replace("_", "-")


def one_of(options: Iterable[object]) -> str:
    """`1, 2 or 3`."""
    *rest, last = map(str, options)
    return f"{', '.join(rest)} or {last}" if rest else last


def check_flags(owner: Any, error: type[InputError] = InputError) -> None:
    """Refuse a value of the wrong type, outside its choices, or below its least. Lists become tuples, paths text."""
    for entry in fields(owner):
        value = getattr(owner, entry.name)
        if "doc" not in entry.metadata or (value is None and entry.default is None):
            continue
        items, takes_list = [value], isinstance(entry.default, tuple)
        if takes_list and (value is None or isinstance(value, (list, tuple))):
            items = list(value or ())
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        object.__setattr__(owner, entry.name, tuple(items) if takes_list else items[0])
        for item in items:
            if wanted := _wanted_instead(item, *(entry.metadata[key] for key in ("kind", "choices", "least"))):
                shown = repr(item) if entry.repr else f"of the type {type(item).__name__}"
                raise error(f"{spelled(entry.name)} cannot be {shown}. Use {wanted}.")


def _wanted_instead(value: Any, kind: type, choices: tuple[str, ...], least: float) -> str | None:
    if choices:
        valid, wanted = value in choices, one_of(choices)
    elif kind in (int, float):
        valid = isinstance(value, (int, kind)) and not isinstance(value, bool) and value >= least
        wanted = f"a {'whole ' if kind is int else ''}number, at least {least}"
    else:
        valid, wanted = isinstance(value, kind), "true or false" if kind is bool else "text"
    return None if valid else wanted
