"""Finds the family of a config. A family is a function from a config to a decoder, in any file of this package."""

import difflib
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from seamline import models
from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.config_keys import KeyAliases
from seamline.checkpoint.files import brief
from seamline.errors import CheckpointError
from seamline.values import one_of

BuildDecoder = Callable[[Config], Decoder]


@dataclass(frozen=True)
class Family:
    build: BuildDecoder
    aliases: KeyAliases
    saved_as: tuple[str, str] | None


_FAMILIES: dict[str, Family] = {}


def family(
    *architectures: str, aliases: Mapping[str, str] | None = None, saved_as: tuple[str, str] | None = None
) -> Callable[[BuildDecoder], BuildDecoder]:
    """Register a function as the family of these `architectures`.

    `aliases` maps the family's own name for a config key to the usual one. A config or an override may use either.

    transformers runs some families on another's class, whose name `save_pretrained` then writes. `saved_as` is that
    architecture, with the `model_type` that tells the two apart.
    """

    def register(build: BuildDecoder) -> BuildDecoder:
        entry = Family(build, KeyAliases(aliases), saved_as)
        for architecture in architectures:
            _FAMILIES[architecture] = entry
        return build

    return register


def build_decoder(config: Config) -> Decoder:
    """The decoder that a config describes. Nothing is loaded."""
    found = find_family(config)
    decoder = found.build(config.with_aliases(found.aliases))
    config.refuse_ignored_keys()
    if decoder.name_map:
        config.name_map = decoder.name_map
    return decoder


def find_family(config: Config) -> Family:
    known = families()
    saved_as = (config.architecture, config.model_type)
    for candidate in known.values():
        if candidate.saved_as == saved_as:
            return candidate
    if config.architecture in known:
        return known[config.architecture]
    close = difflib.get_close_matches(config.architecture[:100], known, n=3, cutoff=0)
    raise CheckpointError(
        f"Seamline does not know the architecture {brief(config.architecture)}. Use one of the "
        f"{len(known)} in docs/models.md, such as {one_of(close)}, or see docs/adding-a-model.md."
    )


@cache
def families() -> dict[str, Family]:
    """Every family, by each of its architectures."""
    for module in pkgutil.iter_modules(models.__path__):
        importlib.import_module(f"{models.__name__}.{module.name}")
    return _FAMILIES
