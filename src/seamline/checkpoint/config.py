"""A model's config.json, behind getters that check each value and know its other spellings."""

import copy
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from seamline.checkpoint.contents import CONFIG, GENERATION_CONFIG
from seamline.checkpoint.files import brief, parse_json, read_json
from seamline.checkpoint.fp8_scheme import Fp8Scheme
from seamline.checkpoint.locate import locate
from seamline.checkpoint.synonyms import NEUTRAL, PER_LAYER, SPELLINGS, VALUE_SPELLINGS
from seamline.errors import CheckpointError

T = TypeVar("T")

MOST_SIZE = 2**31 - 1  # Kernels index with 32 bits.
MOST_LAYERS = 4096
MOST_SMALL = 1 << 16  # of the sizes that `_SMALL` finds: heads, their widths, latents, choices, experts and iterations

_LAYER_KEYS = ("num_hidden_layers", "num_layers")
_ROPE_BASE = ("rope_theta", "partial_rotary_factor", "rotary_dim")
_SMALL = re.compile(r"head|groups|lora_rank|topk|block_size|kpool|experts|iters")
_OVERRIDES = "--json-model-override-args"
_REMEDY = f"Correct {CONFIG}, or set the key with {_OVERRIDES}."


def load_config(model: str, overrides: str = "{}") -> "Config":
    """The config of a folder or a hub id. Nothing else is downloaded."""
    return Config.read(locate(model, weights=False), overrides)


class Config:
    """A config, or a section of one.

    A getter takes the spellings of one setting, beside those that all families share, and reads the first that is
    there; null counts as absent. Without a `default`, an absent setting is an error.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        generation: Mapping[str, Any] | None = None,
        stored: Mapping[str, Any] | None = None,
        prefix: str = "",
        remedy: str = _REMEDY,
    ) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._asked: set[str] = set()  # shared with every config derived from this one
        self._stored = stored
        self._prefix, self._remedy = prefix, remedy
        self.generation = dict(generation or {})

    @classmethod
    def read(cls, folder: Path, overrides: str = "{}") -> "Config":
        """The configs in a folder. The keys of `overrides`, a JSON object, replace those of config.json."""
        stored = flattened(read_json(folder / CONFIG))
        changes = parse_json(overrides, _OVERRIDES, """Write it like '{"num_hidden_layers": 2}'.""")
        generation = folder / GENERATION_CONFIG
        return cls(
            _overridden(stored, flattened(changes)), read_json(generation) if generation.exists() else None, stored
        )

    @classmethod
    def beside(cls, name: str, values: Mapping[str, Any]) -> "Config":
        """The values of another of the model's files, which no override reaches."""
        return cls(values, prefix=f"{name}: ", remedy=f"Correct {name}.")

    def replace(self, **values: Any) -> "Config":
        changed = copy.copy(self)
        changed._values = {key: value for key, value in _changed(self._values, values).items() if value is not None}
        return changed

    def with_defaults(self, **defaults: Any) -> "Config":
        """A family's own defaults, for the keys that are left out. A key that is null stays so."""
        given = self._values.keys() | self._nulls
        return self.replace(**{key: value for key, value in defaults.items() if given.isdisjoint(_spellings(key))})

    def of_layer(self, i: int) -> "Config":
        """With one layer's entry in place of each list that has one for every layer."""
        lists = {key: self._values[key] for key in _spellings(*PER_LAYER) if isinstance(self._values.get(key), list)}
        for key in (key for key, entries in lists.items() if len(entries) <= i):
            raise CheckpointError(f"The config's {self._prefix}{key} has no entry for layer {i}. {self._remedy}")
        return self.replace(**{key: entries[i] for key, entries in lists.items()})

    def refuse_ignored_keys(self) -> None:
        """For a family that has read all that it implements."""
        for key, neutral in NEUTRAL.items():
            if key not in self._asked:
                self.require(key, neutral)

    @property
    def architecture(self) -> str:
        def is_names(value: Any) -> bool:
            return isinstance(value, list) and bool(value) and isinstance(value[0], str)

        names: list[str] = self._get(("architectures",), None, is_names, 'a list such as ["LlamaForCausalLM"]')
        return names[0]

    @property
    def dtype(self) -> str:
        key = "dtype" if self.has("dtype") else "torch_dtype"
        return self.choice(key, ("float32", "bfloat16", "float16"), default="float32")

    @property
    def eos_ids(self) -> frozenset[int]:
        """The ids that end a completion, by either config.json or generation_config.json."""
        ids: set[int] = set()
        for config in (self, Config.beside(GENERATION_CONFIG, self.generation)):
            several = isinstance(config._values.get("eos_token_id"), list)
            ids.update(config.sizes("eos_token_id") if several else [config.size("eos_token_id", default=-1, least=-1)])
        return frozenset(ids - {-1})

    @property
    def quantization(self) -> dict[str, Any]:
        """The checkpoint's own scheme, empty if its weights are plain floats."""
        return self.section("quantization_config")._values

    @property
    def fp8(self) -> Fp8Scheme | None:
        """None if the weights are plain floats, or of a scheme that cannot be loaded."""
        with suppress(CheckpointError):
            return Fp8Scheme.parse(self.section("quantization_config"))
        return None

    @property
    def unloadable(self) -> str | None:
        """Why the weights cannot be loaded, if the config already tells."""
        if not (scheme := self.quantization):
            return None
        try:
            Fp8Scheme.parse(self.section("quantization_config"))
        except CheckpointError as error:
            return (
                f"The checkpoint's weights are quantised (quant_method {brief(scheme.get('quant_method'))}) in a way "
                f"that Seamline cannot load. {error} Or use the unquantised model, with --quantization."
            )
        return None

    @property
    def stored_layers(self) -> int:
        """How many layers the file declares, whatever the overrides say."""
        stored = Config(self._stored or {})
        return (stored if stored.has(*_LAYER_KEYS) else self).size(*_LAYER_KEYS, default=0, least=0)

    def for_rope_of(self, kind: str) -> "Config":
        """Where rope settings are nested by kind of layer, with only those of `kind`."""
        nested = self.section("rope_parameters", "rope_scaling")
        return self.replace(rope_scaling=nested.section(kind)._values) if nested.has(kind) else self

    @property
    def rope(self) -> "Config":
        """All rope settings in one section, from wherever a version of transformers put them. It has a `rope_type`."""
        parameters, scaling = self.section("rope_parameters"), self.section("rope_scaling")
        section = scaling if scaling._values else parameters
        # A scaling replaces the parameters' own, but keeps their base.
        values = {key: parameters._values.get(key, self._values.get(key)) for key in _ROPE_BASE} | section._values
        if layered := [key for key, value in values.items() if isinstance(value, dict)]:
            raise CheckpointError(
                f"Seamline does not implement rope settings by kind of layer ({section._prefix}{layered[0]}). "
                "Use a model with one rope for all layers."
            )
        values.setdefault("rope_type", values.pop("type", "default"))
        # Unlike the others, this key wins at the top level.
        original = "original_max_position_embeddings"
        values[original] = self._values.get(original, values.get(original))
        if values[original] is None and values["rope_type"] in ("llama3", "yarn", "longrope"):
            values[original] = self._values.get("max_position_embeddings")
        return Config(values, prefix=self._prefix)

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
        most = MOST_LAYERS if set(keys) & set(_LAYER_KEYS) else MOST_SMALL if _SMALL.search(keys[0]) else MOST_SIZE
        kind = f"a whole number from {least} to {most}"
        return int(self._get(keys, default, lambda value: is_size(value, least, most), kind))

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._get(keys, default, is_finite, "a finite number"))

    def flag(self, *keys: str, default: bool | None = None) -> bool:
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
        """A lower and an upper limit. The upper may be infinite."""

        def accepts(value: Any) -> bool:
            pair = isinstance(value, (list, tuple)) and len(value) == 2
            finite = pair and is_finite(value[0]) and (value[1] == math.inf or is_finite(value[1]))
            return finite and value[0] <= value[1]

        low, high = self._get((key,), default, accepts, "a lower and an upper limit")
        return float(low), float(high)

    def section(self, *keys: str) -> "Config":
        """A nested object, empty if absent."""
        values: dict[str, Any] = self._get(keys, {}, lambda value: isinstance(value, dict), "an object in braces")
        return Config(values, prefix=f"{self._prefix}{next(filter(self.has, keys), keys[0])}.", remedy=self._remedy)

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
        return next((key for key in _spellings(*keys) if key in self._values), None)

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


def _spellings(*keys: str) -> list[str]:
    return [spelling for key in keys for spelling in (key, *SPELLINGS.get(key, ()))]


def _changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change replaces every spelling of its key."""
    replaced = set(_spellings(*changes))
    return {key: value for key, value in values.items() if key not in replaced} | dict(changes)


def _overridden(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An override of rope's base also holds where the file nests that key."""
    base = {key: changes[key] for key in _ROPE_BASE if key in changes}
    sections = {key: stored[key] for key in ("rope_parameters", "rope_scaling") if isinstance(stored.get(key), dict)}
    return _changed({**stored} | {key: section | base for key, section in sections.items() if section}, changes)


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config nests its decoder's. Only the outer one says what the checkpoint is, and how it is tied."""
    text = Config(values).section("text_config")
    outer = {key: values[key] for key in ("architectures", "tie_word_embeddings") if values.get(key) is not None}
    return dict.fromkeys(text._nulls) | values | text._values | outer


def is_finite(value: Any) -> bool:
    # Python compares an int of any length with a float, where math.isfinite would overflow.
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) <= math.ldexp(1, 1023)


def is_size(value: Any, least: int, most: int) -> bool:
    return is_finite(value) and least <= value <= most and value == int(value)


def _list_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, (list, tuple)) and all(map(accepts, value))
