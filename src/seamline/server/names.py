"""The names under which the model and its adapters are served."""

from collections.abc import Sequence

from seamline.errors import InputError
from seamline.server.refusals import Refusal


class Names:
    def __init__(self, base: str, adapters: Sequence[str]) -> None:
        if base in adapters:
            raise InputError(f"The model and an adapter are both named {base}. Change --served-model-name.")
        self.base = base
        self.adapters = adapters

    def adapter_in(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, as `name` or as SGLang's `base:name`. Any other is the base."""
        if not self.adapters or model is None or model == self.base:
            return None
        for name in (model, model.removeprefix(f"{self.base}:"), model.partition(":")[2]):
            if name in self.adapters:
                return name
        if ":" in model:
            raise self.unknown()
        return None

    def choose(self, model: str | None, lora_path: str | list[str | None] | None) -> tuple[str, object]:
        """The name for the reply, and the engine's `lora_path`."""
        adapter = self.adapter_in(model)
        if adapter and lora_path not in (None, adapter):
            raise InputError(f"model names the adapter {adapter}, but lora_path differs. Give one of them.")
        chosen = adapter or lora_path
        return chosen if isinstance(chosen, str) else self.base, chosen

    def unknown(self) -> Refusal:
        message = f"There is no such model. This server has {', '.join([self.base, *self.adapters])}."
        return Refusal(404, message, param="model")
