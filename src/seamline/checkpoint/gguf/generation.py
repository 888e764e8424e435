"""A GGUF's stop tokens and recommended sampling, as generation_config.json would hold them."""

from typing import Any

from seamline.checkpoint.gguf.vocabulary import Vocabulary

SAMPLING = "general.sampling."

_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(vocabulary: Vocabulary) -> dict[str, Any]:
    """A setting that only llama.cpp has keeps its key, by which the server warns of it."""
    config: dict[str, Any] = {}
    for key in vocabulary.metadata:
        if key.startswith(SAMPLING):
            value = vocabulary.metadata[key]
            if isinstance(value, float):
                value = float(f"{value:.7g}")  # 0.7, which float32 holds as 0.699999988
            config[_KEYS.get(key.removeprefix(SAMPLING), key)] = value

    if vocabulary.end_ids:
        config["eos_token_id"] = sorted(vocabulary.end_ids)
    suppressed = vocabulary.array("suppress_tokens", int)
    if suppressed:
        config["suppress_tokens"] = suppressed
    return config
