"""A model's config.json with its overrides, and what it says of rope, ends of text and quantisation."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from seamline.checkpoint.contents import CONFIG, GENERATION_CONFIG, QUANT_CONFIG
from seamline.checkpoint.files import brief, parse_json, read_json
from seamline.checkpoint.fp8_scheme import Fp8Scheme
from seamline.checkpoint.header import Stored
from seamline.checkpoint.index import stored_in
from seamline.checkpoint.locate import locate
from seamline.checkpoint.scales import paired
from seamline.checkpoint.section import LAYER_KEYS, OVERRIDES, REMEDY, Section, spellings, with_changes
from seamline.checkpoint.spelling import Spelling, View
from seamline.checkpoint.synonyms import NEUTRAL, PER_LAYER
from seamline.errors import CheckpointError

_DTYPES = ("float32", "bfloat16", "float16")
_ROPE_BASE = ("rope_theta", "partial_rotary_factor", "rotary_dim")


def load_config(model: str, overrides: str = "{}") -> "Config":
    """The config of a folder or a hub id. Nothing else is downloaded."""
    return Config.read(locate(model, weights=False), overrides)


class Config(Section):
    """A config, or a section of one, with the settings that every family reads alike."""

    def __init__(
        self,
        values: Mapping[str, Any],
        generation: Mapping[str, Any] | None = None,
        stored: Mapping[str, Any] | None = None,
        prefix: str = "",
        remedy: str = REMEDY,
        folder: Path | None = None,
    ) -> None:
        super().__init__(values, prefix=prefix, remedy=remedy)
        self._stored = stored
        self.generation = dict(generation or {})
        self.folder = folder
        self._views: list[tuple[Spelling, dict[str, View]]] = []

    @classmethod
    def read(cls, folder: Path, overrides: str = "{}", remedy: str = REMEDY) -> "Config":
        """The configs in a folder. The keys of `overrides`, a JSON object, replace those of config.json."""
        stored = flattened(read_json(folder / CONFIG))
        if stored.get("quantization_config") is None and (folder / QUANT_CONFIG).exists():
            stored["quantization_config"] = _modelopt_scheme(read_json(folder / QUANT_CONFIG))
        changes = parse_json(overrides, OVERRIDES, """Write it like '{"num_hidden_layers": 2}'.""")
        generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else None
        return cls(_overridden(stored, flattened(changes)), generation, stored, remedy=remedy, folder=folder)

    def of_layer(self, i: int) -> "Config":
        """With one layer's entry in place of each list that has one for every layer."""
        lists = {key: self._values[key] for key in spellings(*PER_LAYER) if isinstance(self._values.get(key), list)}
        for key in (key for key, entries in lists.items() if len(entries) <= i):
            raise CheckpointError(f"The config's {self._prefix}{key} has no entry for layer {i}. {self._remedy}")
        return self.replace(**{key: entries[i] for key, entries in lists.items()})

    @property
    def asked_keys(self) -> set[str]:
        """Those that have been looked for so far, in every spelling."""
        return set(spellings(*self._asked))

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
        """Of the plain weights. If the config does not say, the files do, as in transformers."""
        if self.has("dtype") and not self.text("dtype").startswith(("auto", "float8")):
            return self.choice("dtype", _DTYPES)
        size_bytes = Counter[str]()
        for name in paired(self._headers):
            size_bytes[self._headers[name].dtype] += self._headers[name].size_bytes
        if found := [dtype for dtype in _DTYPES if size_bytes[dtype]]:
            return max(found, key=size_bytes.__getitem__)
        return "bfloat16" if self.quantization or self.has("dtype") else "float32"

    def views(self, spelling: Spelling) -> dict[str, View]:
        """The folder's tensors under that spelling. Empty if they cannot be read, which `Tensors.open` explains."""
        for known, views in self._views:
            if known == spelling:
                return views
        views = {}
        with suppress(CheckpointError):
            views = spelling.views(self._headers)
        self._views.append((spelling, views))
        return views

    @cached_property
    def _headers(self) -> dict[str, Stored]:
        with suppress(CheckpointError):
            return stored_in(self.folder) if self.folder else {}
        return {}

    @property
    def eos_ids(self) -> frozenset[int]:
        """The ids that end a completion, by either config.json or generation_config.json."""
        ids: set[int] = set()
        for config in (self, Section.beside(GENERATION_CONFIG, self.generation)):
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
        return (stored if stored.has(*LAYER_KEYS) else self).size(*LAYER_KEYS, default=0, least=0)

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


def _modelopt_scheme(values: dict[str, Any]) -> dict[str, Any] | None:
    """None if ModelOpt has quantised only the cache."""
    outer = Section.beside(QUANT_CONFIG, values)
    scheme = outer.section("quantization") if outer.has("quantization") else outer
    return {"quant_method": "modelopt"} | scheme._values if scheme.has("quant_algo") else None


def _overridden(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An override of rope's base also holds where the file nests that key."""
    base = {key: changes[key] for key in _ROPE_BASE if key in changes}
    sections = {key: stored[key] for key in ("rope_parameters", "rope_scaling") if isinstance(stored.get(key), dict)}
    return with_changes({**stored} | {key: section | base for key, section in sections.items() if section}, changes)


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config nests its decoder's. Only the outer one says what the checkpoint is, and how it is tied."""
    text = Config(values).section("text_config")
    outer = {key: values[key] for key in ("architectures", "tie_word_embeddings") if values.get(key) is not None}
    return dict.fromkeys(text._nulls) | values | text._values | outer
