"""How one request chooses its tokens and when it stops. The names and defaults are SGLang's."""

import difflib
import json
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from seamline import values
from seamline.errors import InputError

DEFAULT_NEW_TOKENS = 128
MOST_SAMPLES = 1024
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1024
MOST_LISTED_IDS = 1024
MOST_NGRAM_TOKENS = 128
MOST_BIASES = 1024  # they travel to every rank with every draw
MOST_GRAMMAR_CHARACTERS = 1 << 17
GREEDY_BELOW = 1e-6  # dividing float32 logits by less could overflow
_MOST_BIAS = 1e30
GRAMMARS = ("json_schema", "regex", "lark")
_WITHOUT_EFFECT = ("spaces_between_special_tokens",)  # SGLang's client sends it, and only slow tokenizers read it
_ABSENT = ("ebnf", "structural_tag", "stop_regex", "beam_width", "custom_params")


class Grammar(NamedTuple):
    kind: str  # the key that gave it
    text: str


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The repetition penalty counts the prompt too, as in transformers. The other two count only the output."""

    max_new_tokens: int | None = None  # None: as many as there is room for, up to `default_new_tokens`
    default_new_tokens: float = DEFAULT_NEW_TOKENS  # infinite where the caller passed None
    min_new_tokens: int = 0  # until then, no stop id can be chosen
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[list[int], ...] = ()
    begin_suppress_tokens: frozenset[int] = frozenset()
    sampling_seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    grammar: Grammar | None = None

    @property
    def bans_tokens(self) -> bool:
        return bool(self.no_repeat_ngram_size or self.bad_words_ids or self.begin_suppress_tokens)

    @classmethod
    def parse(cls, given: object, vocabulary: int) -> "SamplingParams":
        """Check a caller's dict. None means the default, but for `max_new_tokens`, where it means no limit."""
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise values.invalid("sampling_params", given, "a dict, or a list with one dict for each prompt")
        checks = _checks(vocabulary)
        parsed: dict[str, Any] = {}
        for key, value in given.items():
            if key in _WITHOUT_EFFECT or (key in _ABSENT and isinstance(value, Sized) and not len(value)):
                continue
            if key not in checks and key not in _ABSENT:
                close = difflib.get_close_matches(str(key), checks, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(checks)}."
                raise InputError(f"sampling_params has no key {key!r}. {hint}")
            if value is not None:
                if key in _ABSENT:
                    raise InputError(f"Seamline does not support {key} in sampling_params. Leave it out.")
                parsed[key] = checks[key](key, value)
        if given.get("max_new_tokens", 0) is None:
            parsed["default_new_tokens"] = math.inf
        grammars = [parsed.pop(key) for key in GRAMMARS if key in parsed]
        if len(grammars) > 1:
            raise InputError(f"{grammars[0].kind} and {grammars[1].kind} cannot both hold. Give one of them.")
        params = cls(**parsed, grammar=grammars[0] if grammars else None)
        if params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens:
            raise InputError(
                f"min_new_tokens ({params.min_new_tokens}) exceeds max_new_tokens ({params.max_new_tokens}). "
                "Lower the one or raise the other."
            )
        return params


def _checks(vocabulary: int) -> dict[str, Callable[[str, Any], object]]:
    return {
        "max_new_tokens": values.Integer(least=0).check,
        "min_new_tokens": values.Integer(least=0).check,
        "temperature": _temperature,
        "top_k": partial(_top_k, vocabulary),
        "top_p": values.Number(least=0, most=1).check,  # 0 keeps only the best token
        "min_p": values.Number(least=0, most=1).check,
        "frequency_penalty": values.Number(least=-2, most=2).check,
        "presence_penalty": values.Number(least=-2, most=2).check,
        "repetition_penalty": values.Number(least=1e-6, most=1e6).check,
        "logit_bias": partial(_logit_bias, vocabulary),
        "no_repeat_ngram_size": values.Integer(least=0, most=MOST_NGRAM_TOKENS).check,
        "bad_words_ids": partial(_bad_words, vocabulary),
        "begin_suppress_tokens": partial(_token_set, vocabulary),
        "sampling_seed": values.Integer(least=-(2**63), most=2**64 - 1).check,
        "n": values.Integer(least=1, most=MOST_SAMPLES).check,
        "stop": _stop,
        "stop_token_ids": partial(_token_set, vocabulary),
        "ignore_eos": values.BOOLEAN.check,
        "no_stop_trim": values.BOOLEAN.check,
        "skip_special_tokens": values.BOOLEAN.check,
        "json_schema": _json_schema,
        "regex": _grammar,
        "lark": _grammar,
    }


def _temperature(name: str, value: object) -> float:
    temperature = values.Number(0, 1e30).check(name, value)
    return 0.0 if temperature < GREEDY_BELOW else temperature


def _top_k(vocabulary: int, name: str, value: object) -> int:
    """SGLang keeps all tokens at -1, and transformers and vLLM at 0."""
    kept = values.Integer(-1).check(name, value)
    return kept if 0 < kept < vocabulary else -1


def _logit_bias(vocabulary: int, name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise values.invalid(name, value, "a dict from token ids to numbers")
    if len(value) > MOST_BIASES:
        raise InputError(f"{name} has {len(value)} entries. Use at most {MOST_BIASES}, or a regex.")
    bias = {}
    for key, amount in value.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys are text
        token = values.TokenId(vocabulary).check(f"A key of {name}", int(key) if is_digits else key)
        bans = isinstance(amount, float) and amount == -math.inf
        bias[token] = -math.inf if bans else values.Number(-_MOST_BIAS, _MOST_BIAS).check(f"{name}[{token}]", amount)
    return bias


def _bad_words(vocabulary: int, name: str, value: object) -> tuple[list[int], ...]:
    wanted = f"at most {MOST_LISTED_IDS} lists, each of 1 to {MOST_NGRAM_TOKENS} token ids"
    if not isinstance(value, (list, tuple)) or len(value) > MOST_LISTED_IDS:
        raise values.invalid(name, value, wanted)
    words = tuple(values.token_ids(f"{name}[{index}]", word, vocabulary) for index, word in enumerate(value))
    if not all(0 < len(word) <= MOST_NGRAM_TOKENS for word in words):
        raise values.invalid(name, value, wanted)
    return words


def _stop(name: str, value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, (list, tuple)) or len(stops) > MOST_STOPS:
        raise values.invalid(name, value, f"a string, or a list of at most {MOST_STOPS} strings")
    for stop in stops:
        if len(values.unicode_text(f"A {name} string", stop)) > MOST_STOP_CHARACTERS:
            raise values.invalid(f"A {name} string", stop, f"at most {MOST_STOP_CHARACTERS} characters")
    return tuple(stop for stop in stops if stop)  # an empty string is how some clients say "none"


def _json_schema(name: str, value: object) -> Grammar:
    if not isinstance(value, (str, dict)):
        raise values.invalid(name, value, "a JSON schema, as a dict or as text")
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be written as JSON: {error}. Give a JSON schema.") from None
    return _grammar(name, text)


def _grammar(name: str, value: object) -> Grammar:
    text = values.unicode_text(name, value)
    if len(text) > MOST_GRAMMAR_CHARACTERS:
        raise InputError(f"{name} has {len(text)} characters. Use at most {MOST_GRAMMAR_CHARACTERS}.")
    return Grammar(name, text)


def _token_set(vocabulary: int, name: str, value: object) -> frozenset[int]:
    if isinstance(value, Sized) and len(value) > MOST_LISTED_IDS:
        raise InputError(f"{name} has {len(value)} entries. Use at most {MOST_LISTED_IDS}.")
    return frozenset(values.token_ids(name, list(value) if isinstance(value, (set, frozenset)) else value, vocabulary))
