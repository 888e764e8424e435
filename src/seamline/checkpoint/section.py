"""An object of settings, behind getters that check each value and know its other spellings."""

import copy
import math
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

from seamline.checkpoint.contents import CONFIG
from seamline.checkpoint.files import brief
from seamline.checkpoint.synonyms import NULL_IS_A_VALUE, SPELLINGS, VALUE_SPELLINGS
from seamline.errors import CheckpointError

T = TypeVar("T")

MOST_SIZE = 2**31 - 1  # Kernels index with 32 bits.
MOST_FLOAT32 = 3.4e38
MOST_LAYERS = 4096
MOST_SMALL = 1 << 16  # of the sizes that `_SMALL` finds: heads, their widths, latents, choices, experts and iterations

LAYER_KEYS = ("num_hidden_layers", "num_layers")
OVERRIDES = "--json-model-override-args"
REMEDY = f"Correct {CONFIG}, or set the key with {OVERRIDES}."

_SMALL = re.compile(r"head|groups|lora_rank|topk|block_size|kpool|experts|iters")


class Section:
    """A getter takes the spellings of one setting, beside those that all families share, and reads the first that is
    there; null counts as absent. Without a `default`, an absent setting is an error.
    """

    def __init__(self, values: Mapping[str, Any], *, prefix: str = "", remedy: str = REMEDY) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._meant_nulls = self._nulls.intersection(_NULL_IS_A_VALUE)
        self._asked: set[str] = set()  # shared with every section derived from this one
        self._prefix, self._remedy = prefix, remedy

    @classmethod
    def beside(cls, name: str, values: Mapping[str, Any]) -> Self:
        """The values of another of the model's files, which no override reaches."""
        return cls(values, prefix=f"{name}: ", remedy=f"Correct {name}.")

    def replace(self, **values: Any) -> Self:
        changed = copy.copy(self)
        changed._values = {key: value for key, value in with_changes(self._values, values).items() if value is not None}
        return changed

    def with_defaults(self, **defaults: Any) -> Self:
        """A family's own defaults, for the keys that are left out. Null counts as left out, unless it has a meaning."""
        given = self._values.keys() | self._meant_nulls
        return self.replace(**{key: value for key, value in defaults.items() if given.isdisjoint(spellings(key))})

    @property
    def values(self) -> dict[str, Any]:
        """Those that are not null, unchecked."""
        return self._values

    @property
    def keys(self) -> list[str]:
        return list(self._values)

    def has(self, *keys: str) -> bool:
        return self._find(*keys) is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._find(key) or key), (list, tuple))

    def is_text(self, key: str) -> bool:
        return isinstance(self._values.get(self._find(key) or key), str)

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        most = MOST_LAYERS if set(keys) & set(LAYER_KEYS) else MOST_SMALL if _SMALL.search(keys[0]) else MOST_SIZE
        kind = f"a whole number from {least} to {most}"
        return int(self._get(keys, default, lambda value: is_size(value, least, most), kind))

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._get(keys, default, is_finite, "a finite number"))

    def flag(self, *keys: str, default: bool | None = None) -> bool:
        if not self._meant_nulls.isdisjoint(spellings(*keys)):
            default = False
        return bool(self._get(keys, default, lambda value: value in (False, True), "true or false"))

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        if self.is_text(key) and (usual := VALUE_SPELLINGS.get(self.text(key), "")) in options:
            return usual
        self.require(key, *options)
        return self.text(key, default)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get((key,), default, lambda value: isinstance(value, str), "a string")

    def texts(self, key: str) -> tuple[str, ...]:
        """Empty if absent."""
        entries: list[str] = self._get((key,), [], _list_of(lambda value: isinstance(value, str)), "a list of strings")
        return tuple(entries)

    def length(self, key: str) -> int:
        entries: list[Any] = self._get((key,), None, _list_of(lambda _: True), "a list")
        return len(entries)

    def sizes(self, *keys: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of sizes or indices, which may be 0."""
        accepts = _list_of(lambda value: is_size(value, 0, MOST_SIZE))
        return tuple(map(int, self._get(keys, default, accepts, f"a list of whole numbers from 0 to {MOST_SIZE}")))

    def numbers(self, *keys: str, default: tuple[float, ...] | None = None) -> tuple[float, ...]:
        return tuple(map(float, self._get(keys, default, _list_of(is_finite), "a list of finite numbers")))

    def interval(self, key: str, default: tuple[float, float]) -> tuple[float, float]:
        """A lower and an upper limit. The upper may be infinite, and is so if float32 cannot hold it."""

        def accepts(value: Any) -> bool:
            pair = isinstance(value, (list, tuple)) and len(value) == 2
            finite = pair and is_finite(value[0]) and (value[1] == math.inf or is_finite(value[1]))
            return finite and value[0] <= value[1] and abs(value[0]) <= MOST_FLOAT32

        low, high = self._get((key,), default, accepts, "a lower and an upper limit")
        return float(low), float(high) if high <= MOST_FLOAT32 else math.inf

    def section(self, *keys: str) -> Self:
        """A nested object, empty if absent."""
        values: dict[str, Any] = self._get(keys, {}, lambda value: isinstance(value, dict), "an object in braces")
        return type(self)(values, prefix=f"{self._prefix}{next(filter(self.has, keys), keys[0])}.", remedy=self._remedy)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that would otherwise be ignored, unless it is absent or has an `allowed` value."""
        key = self._find(key) or key
        if key in self._values and self._values[key] not in allowed:
            known = " or ".join(map(brief, allowed)) or "null"
            raise CheckpointError(
                f"Seamline does not implement {self._prefix}{key}={brief(self._values[key])}. "
                f"Use a model where it is {known}."
            )

    def _find(self, *keys: str) -> str | None:
        """The spelling that the config uses."""
        self._asked.update(keys)
        return next((key for key in spellings(*keys) if key in self._values), None)

    def _get(self, keys: tuple[str, ...], default: T | None, accepts: Callable[[Any], bool], kind: str) -> T:
        if key := self._find(*keys):
            value: T = self._values[key]
            if not accepts(value):
                raise CheckpointError(f"The config's {self._prefix}{key} is {brief(value)}, not {kind}. {self._remedy}")
            return value
        if default is None:
            raise CheckpointError(
                f"The config has no {' or '.join(self._prefix + key for key in keys)}. {self._remedy}"
            )
        return default


def spellings(*keys: str) -> list[str]:
    return [spelling for key in keys for spelling in (key, *SPELLINGS.get(key, ()))]


_NULL_IS_A_VALUE = spellings(*NULL_IS_A_VALUE)


def with_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change replaces every spelling of its key."""
    replaced = set(spellings(*changes))
    return {key: value for key, value in values.items() if key not in replaced} | dict(changes)


def is_finite(value: Any) -> bool:
    # Python compares an int of any length with a float, where math.isfinite would overflow.
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def is_size(value: Any, least: int, most: int) -> bool:
    return is_finite(value) and least <= value <= most and value == int(value)


def _list_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, (list, tuple)) and all(map(accepts, value))
