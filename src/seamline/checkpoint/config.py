"""A model's config.json with its overrides, and what it says of rope, ends of text and quantisation."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from seamline.checkpoint import rope_settings
from seamline.checkpoint.contents import CONFIG, GENERATION_CONFIG, QUANT_CONFIG
from seamline.checkpoint.files import brief, parse_json, read_json
from seamline.checkpoint.fp8_scheme import Fp8Scheme
from seamline.checkpoint.header import Stored
from seamline.checkpoint.index import stored_in
from seamline.checkpoint.locate import locate
from seamline.checkpoint.scales import paired
from seamline.checkpoint.section import LAYER_KEYS, MOST_SIZE, OVERRIDES, REMEDY, Section, spellings, with_changes
from seamline.checkpoint.synonyms import BORROWED_CLASSES, NEUTRAL, PER_LAYER, VALUE_SPELLINGS
from seamline.checkpoint.weight_names import View, WeightNameMap
from seamline.errors import CheckpointError

_DTYPES = ("float32", "bfloat16", "float16")


def load_config(model: str, overrides: str = "{}") -> "Config":
    """The config of a folder or a hub id. Nothing else is downloaded."""
    return Config.read(locate(model, weights=False), overrides)


class Config(Section):
    """A config, or a section of one, with the settings that every family reads alike."""

    def __init__(
        self,
        values: Mapping[str, Any],
        generation: Mapping[str, Any] | None = None,
        changes: Mapping[str, Any] | None = None,
        prefix: str = "",
        remedy: str = REMEDY,
        folder: Path | None = None,
    ) -> None:
        super().__init__(_overridden(values, changes) if changes else values, prefix=prefix, remedy=remedy)
        self._stored, self._changes = Section(values), Section(changes or {})
        self.generation = dict(generation or {})
        self.folder = folder
        self._views: list[tuple[WeightNameMap, dict[str, View]]] = []

    @classmethod
    def read(cls, folder: Path, overrides: str = "{}", remedy: str = REMEDY) -> "Config":
        """The configs in a folder. The keys of `overrides`, a JSON object, replace those of config.json."""
        stored = flattened(read_json(folder / CONFIG))
        if stored.get("quantization_config") is None and (folder / QUANT_CONFIG).exists():
            stored["quantization_config"] = _modelopt_scheme(read_json(folder / QUANT_CONFIG))
        changes = parse_json(overrides, OVERRIDES, """Write it like '{"num_hidden_layers": 2}'.""")
        generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else None
        return cls(stored, generation, flattened(changes), remedy=remedy, folder=folder)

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
        return BORROWED_CLASSES.get((names[0], self.text("model_type", default="")), names[0])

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

    def views(self, spelling: WeightNameMap) -> dict[str, View]:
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
        if not self._stored.has(*LAYER_KEYS) and self._stored.has("layer_types"):
            return self._stored.length("layer_types")
        return (self._stored if self._stored.has(*LAYER_KEYS) else self).size(*LAYER_KEYS, default=0, least=0)

    def for_rope_of(self, kind: str) -> "Config":
        """With only those rope settings that hold for one kind of layer."""
        return self.replace(**rope_settings.sections_of(self, kind))

    @property
    def rope(self) -> "Config":
        """All rope settings in one section. It has a `rope_type`."""
        return Config(rope_settings.gathered(self), prefix=self._prefix)

    @property
    def context_length(self) -> int:
        """`max_position_embeddings`, or more where rope's scaling reaches further, unless an override sets that key."""
        positions = self.size("max_position_embeddings")
        rope = self.for_rope_of("full_attention").rope
        kind = VALUE_SPELLINGS.get(rope.text("rope_type"), rope.text("rope_type"))
        if kind not in ("yarn", "linear") or self._changes.has("max_position_embeddings"):
            return positions
        reach = rope.size(rope_settings.ORIGINAL) * rope.number("factor", default=1.0)
        return int(max(positions, min(reach, MOST_SIZE)))


def _modelopt_scheme(values: dict[str, Any]) -> dict[str, Any] | None:
    """None if ModelOpt has quantised only the cache."""
    outer = Section.beside(QUANT_CONFIG, values)
    scheme = outer.section("quantization") if outer.has("quantization") else outer
    return {"quant_method": "modelopt"} | scheme._values if scheme.has("quant_algo") else None


def _overridden(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in changes.items() if key not in rope_settings.STORED}
    if not changes.keys().isdisjoint(LAYER_KEYS):  # which are no spellings, since LongCat counts halves by the first
        plain = dict.fromkeys(LAYER_KEYS) | plain
    if isinstance(changes.get("vision_config"), dict):  # like text_config, it changes key by key
        plain["vision_config"] = Section(stored).section("vision_config").values | changes["vision_config"]
    return with_changes(stored, plain) | rope_settings.overridden_sections(Section(stored), changes)


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config nests its decoder's. Only the outer one says what the checkpoint is, and how it is tied."""
    text = Config(values).section("text_config")
    outer = {key: values[key] for key in ("architectures", "tie_word_embeddings") if values.get(key) is not None}
    return dict.fromkeys(text._nulls) | values | text._values | outer
