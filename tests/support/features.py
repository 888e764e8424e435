"""Seeded draws of all that a layout must combine with: drafts, adapters, and unequal ranks and parts."""

from dataclasses import dataclass
from pathlib import Path

from seamline.checkpoint.config import Config
from seamline.models.registry import describe
from tests.support.adapters import random_adapter
from tests.support.drafts import algorithms_for, drafted


@dataclass(frozen=True)
class Features:
    model: Path
    flags: dict
    adapter: Path | None

    @property
    def adapter_flags(self):
        return {"lora_paths": [f"tuned={self.adapter}"]} if self.adapter else {}

    def draw_adapters(self, rng, prompts):
        """A `lora_path` for each."""
        return [rng.choice(["tuned", "tuned", None]) if self.adapter else None for _ in prompts]


def draw_features(rng, folder, layout):
    model, flags = folder, {}
    if rng.random() < 0.6:
        model, flags = drafted(folder, rng.choice(algorithms_for(folder.name)))
        flags["speculative_num_steps"] = rng.choice([1, 2, 3, 5])
    if rng.random() < 0.25:
        flags["rank_weights"] = [rng.choice([1, 1, 2, 5]) for _ in range(layout["tp_size"])]
    if rng.random() < 0.5:
        layers = describe(Config.read(folder)).layers
        cuts = sorted(rng.randint(0, layers) for _ in range(layout["pp_size"] - 1))
        flags["pp_layers"] = [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)]
    return Features(model, flags, random_adapter(folder, 0) if rng.random() < 0.3 else None)
