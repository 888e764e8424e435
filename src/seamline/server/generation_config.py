"""The sampling that a model's makers recommend in generation_config.json, as the defaults of the OpenAI routes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from seamline import values
from seamline.engine.requests.sampling_params import SamplingParams
from seamline.errors import InputError
from seamline.server.fields import Json

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens", "min_new_tokens"),
    *("no_repeat_ngram_size", "begin_suppress_tokens"),
)
# The other keys that change transformers' output, each with the value, beside null, at which it does not.
NOT_APPLIED: Json = {
    **{"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": None},
    **{"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0, "guidance_scale": 1},
    **{"encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **{"min_length": 0, "max_time": None, "exponential_decay_length_penalty": None, "token_healing": False},
    **{"sequence_bias": [], "force_words_ids": [], "constraints": []},
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "watermarking_config": None},
    "remove_invalid_values": False,
}


def model_defaults(generation: Mapping[str, Any], vocabulary: int, context: int, eos_ids: frozenset[int]) -> Json:
    """The engine's sampling keys for those of the file. Any that has none is named in a warning."""
    given = {key: value for key, value in generation.items() if value is not None}
    defaults = {key: given[key] for key in _SAME_NAME if key in given}
    ignored = [key for key, neutral in NOT_APPLIED.items() if given.get(key, neutral) != neutral]
    try:
        if not values.BOOLEAN.check("do_sample", given.get("do_sample", True)):
            defaults["temperature"] = 0
        if "stop_strings" in given:
            defaults["stop"] = given["stop_strings"]
        words = _bad_words(given.get("bad_words_ids", []), vocabulary)
        banned = values.token_ids("suppress_tokens", given.get("suppress_tokens", []), vocabulary)
        banned += [word[0] for word in words if len(word) == 1 and word[0] not in eos_ids]  # as transformers does
        if banned:
            defaults["logit_bias"] = dict.fromkeys(map(str, banned), -math.inf)
        if phrases := [word for word in words if len(word) > 1]:
            defaults["bad_words_ids"] = phrases
        if (
            "max_new_tokens" not in given
            and values.Integer(0).check("max_length", given.get("max_length", context)) < context
        ):
            ignored.append("max_length")
        SamplingParams.parse(defaults, vocabulary)
    except InputError as error:
        raise InputError(f"In generation_config.json, {error} Or pass --sampling-defaults openai.") from None
    if ignored:
        logging.getLogger("seamline").warning(
            "Seamline does not apply these settings of generation_config.json: %s.", ", ".join(ignored)
        )
    return defaults


def _bad_words(given: object, vocabulary: int) -> list[list[int]]:
    if not isinstance(given, list):
        raise values.invalid("bad_words_ids", given, "a list of lists of token ids")
    return [values.token_ids("bad_words_ids", word, vocabulary) for word in given]
