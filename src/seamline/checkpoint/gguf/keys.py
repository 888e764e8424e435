"""The metadata of a GGUF's architecture, behind a config's getters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from seamline.checkpoint.files import brief
from seamline.checkpoint.section import Section
from seamline.errors import CheckpointError

REMEDY = "Use a file from llama.cpp's converter, or the model in safetensors."


class Keys(Section):
    """Its keys lack the architecture's name: `llama.block_count` is `block_count`."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any], architecture: str) -> "Keys":
        prefix = f"{architecture}."
        values = {key.removeprefix(prefix): _as_written(metadata[key]) for key in metadata if key.startswith(prefix)}
        return cls(values, prefix=prefix, remedy=REMEDY)

    def unchecked(self, key: str) -> Any:
        """For a value that goes into the config, whose own getters check it. None if absent."""
        return self._unchecked(key)

    def per_layer(self, key: str, num_layers: int, default: Any = None) -> list[Any]:
        """Unchecked. A single value holds for every layer."""
        value = self._unchecked(key)
        if not isinstance(value, list):
            return [default if value is None else value] * num_layers
        if len(value) < num_layers:
            raise CheckpointError(f"Its {self._prefix}{key} has no entry for layer {len(value)}. {REMEDY}")
        return value[:num_layers]

    def ignore(self, *keys: str) -> None:
        """For keys that change nothing, or that repeat what other keys and the tensors say."""
        self._asked_keys.update(keys)

    def refuse_unread(self) -> None:
        for key, value in self._values.items():
            if key not in self._asked_keys:
                raise CheckpointError(
                    f"Seamline does not implement {self._prefix}{key}={brief(value)}. Use a model without it."
                )


def _as_written(value: Any) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, which is what the original config said."""
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    if isinstance(value, float) and abs(value) <= float(np.finfo(np.float32).max):
        return float(str(np.float32(value)))
    return value
