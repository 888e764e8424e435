"""The sampling that a model's makers recommend in its files, as the defaults of the OpenAI routes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from seamline.checkpoint.gguf.generation import SAMPLING
from seamline.engine.requests.sampling_params import SamplingParams
from seamline.errors import InputError
from seamline.server.schema_base import Json
from seamline.values import BOOLEAN, Integer, invalid, token_ids

logger = logging.getLogger("seamline")

# Keys that the file and the engine share. The first only shape the distribution of the next token.
_DISTRIBUTION_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_LENGTH_AND_BAN_KEYS = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "begin_suppress_tokens")
# The other keys that change transformers' output, each with the value, beside null, at which it does not.
_UNAPPLIED_KEYS: Json = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "max_time": None,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "sequence_bias": [],
    "force_words_ids": [],
    "constraints": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "watermarking_config": None,
    "remove_invalid_values": False,
}


def model_defaults(
    generation_config: Mapping[str, Any], vocab_size: int, max_model_len: int, eos_ids: frozenset[int], source: str
) -> Json:
    """The engine's sampling keys for those of the `source`. Any that has none is named in a warning."""
    config = {key: value for key, value in generation_config.items() if value is not None}
    try:
        defaults = _sampling_params(config, vocab_size, eos_ids)
        unapplied = _unapplied_keys(config, max_model_len)
        SamplingParams.parse(defaults, vocab_size)
    except InputError as error:
        raise InputError(f"In {source}, {error} Or pass --sampling-defaults openai.") from None
    if unapplied:
        logger.warning("Seamline does not apply these settings of %s: %s.", source, ", ".join(unapplied))
    return defaults


def defaults_under_grammar(defaults: Json) -> Json:
    """A model's own lengths, stops and bans yield to a grammar: they would cut its answer short, or leave no token."""
    return {key: value for key, value in defaults.items() if key in _DISTRIBUTION_KEYS}


def _sampling_params(config: Json, vocab_size: int, eos_ids: frozenset[int]) -> Json:
    params = {key: config[key] for key in (*_DISTRIBUTION_KEYS, *_LENGTH_AND_BAN_KEYS) if key in config}
    if not BOOLEAN.check("do_sample", config.get("do_sample", True)):
        params["temperature"] = 0
    if "stop_strings" in config:
        params["stop"] = config["stop_strings"]

    bad_words = config.get("bad_words_ids", [])
    if not isinstance(bad_words, list):
        raise invalid("bad_words_ids", bad_words, "a list of lists of token ids")
    banned_tokens = token_ids("suppress_tokens", config.get("suppress_tokens", []), vocab_size)
    banned_phrases = []
    for entry in bad_words:
        word = token_ids("bad_words_ids", entry, vocab_size)
        if len(word) > 1:
            banned_phrases.append(word)
        elif word and word[0] not in eos_ids:  # as transformers does
            banned_tokens.append(word[0])
    if banned_tokens:
        params["logit_bias"] = dict.fromkeys(map(str, banned_tokens), -math.inf)
    if banned_phrases:
        params["bad_words_ids"] = banned_phrases
    return params


def _unapplied_keys(config: Json, max_model_len: int) -> list[str]:
    keys = [key for key, neutral in _UNAPPLIED_KEYS.items() if config.get(key, neutral) != neutral]
    keys += [key for key in config if key.startswith(SAMPLING)]  # of a GGUF, which only llama.cpp has
    if "max_length" in config and "max_new_tokens" not in config:
        max_length = Integer(minimum=0).check("max_length", config["max_length"])
        if max_length < max_model_len:
            keys.append("max_length")
    return keys
