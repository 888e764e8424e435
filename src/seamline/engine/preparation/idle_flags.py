"""An engine flag with nothing to act on is no error, but the user is told. `blocks.idle_flags` has the layout's."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config, flattened
from seamline.checkpoint.contents import CONFIG
from seamline.checkpoint.files import read_json
from seamline.checkpoint.section import OVERRIDES
from seamline.engine.settings import Settings
from seamline.flags import spelled


def idle_flags(settings: Settings, config: Config, decoder: Decoder) -> list[str]:
    """One sentence for each flag of the layout or the engine that was set and changes nothing."""
    reasons: dict[str, str] = {}
    for idle, reason, *names in _conditions(settings, decoder):
        for name in names:
            if idle and getattr(settings, name) != getattr(Settings, name):
                reasons.setdefault(name, reason)
    own = [f"{spelled(name)} has no effect: {reason}." for name, reason in reasons.items()]
    if settings.locations.revision and Path(settings.model_path).expanduser().exists():
        own.append("--revision has no effect: the model is a folder on this machine.")
    return [*decoder.idle_flags(settings.layout, settings.numerics), *own, *_mistyped_overrides(settings, config)]


def _conditions(settings: Settings, decoder: Decoder) -> Iterator[tuple[bool, str, *tuple[str, ...]]]:
    yield not decoder.features, "the model takes no images", "max_image_pixels", "max_image_tokens"
    yield not decoder.recurrent, "the model has no recurrent state", "max_state_snapshots"
    yield settings.disable_radix_cache, "no prefix is cached", "max_state_snapshots"
    unsplit = (settings.split_prefill_layers or 0) >= decoder.layers
    yield unsplit, f"the model has only {decoder.layers} layers", "split_prefill_layers"


def _mistyped_overrides(settings: Settings, config: Config) -> Iterator[str]:
    """Only a key that is nearly a known one counts, since some are read later. One of those is eos_token_id."""
    stored = flattened(read_json(config.folder / CONFIG)) if config.folder else {}
    known = {*stored, *config.asked_keys, "eos_token_id"}
    for key in json.loads(settings.json_model_override_args):
        if key not in known and (close := difflib.get_close_matches(key, known, 1, cutoff=0.9)):
            yield f"{key} in {OVERRIDES} has no effect: the model has no such key. Did you mean {close[0]}?"
