"""The base classes of the schemas, which decide what becomes of an unknown key.

None that asks for something is passed over in silence.
"""

import difflib
import re
import reprlib
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would each get an error

_EMPTY_VALUES: list[Any] = [None, False, "", [], {}]
_MAX_NAME_CHARACTERS = 100  # that are compared with the known keys

_ONLY_IN_CHATS = "It is a field of /v1/chat/completions"
_IN_SAMPLING_PARAMS = "It belongs in sampling_params"
# Other servers' fields, for which false or empty asks for something too, and how to ask for that here.
_HINTS_EVEN_IF_EMPTY = {
    "do_sample": "Use temperature 0",
    "skip_special_tokens": _IN_SAMPLING_PARAMS,
    **dict.fromkeys(("think", "thinking", "reasoning"), "Use enable_thinking in a chat"),
    **dict.fromkeys(("add_bos_token", "add_bos", "add_special"), "Use add_special_tokens"),
    **dict.fromkeys(("enable_thinking", "add_generation_prompt", "include_reasoning"), _ONLY_IN_CHATS),
    **dict.fromkeys(("use_chat_template", "apply_chat_template"), "Use /v1/completions"),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), "Use json_schema or regex"),
    **dict.fromkeys(("allowed_token_ids", "detokenize", "parse_special", "web_search_options"), "Leave it out"),
}
_HINTS = _HINTS_EVEN_IF_EMPTY | {
    "functions": "Use tools",
    "function_call": "Use tool_choice",
    "include_stop_str_in_output": "Use no_stop_trim",
    **dict.fromkeys(("temperature", "top_p", "top_k", "n", "stop", "json_schema", "regex"), _IN_SAMPLING_PARAMS),
}
# Keys that clients and their libraries keep for themselves.
_BOOKKEEPING_KEYS = {
    "annotations",
    "cache_control",
    "format",
    "id",
    "index",
    "parsed",
    "parsed_arguments",
    "prompt_cache_breakpoint",
    "provider_specific_fields",
    "uuid",
}
# Keys by which other servers take a message's or a tool's substance, where no template would look for it.
_UNSUPPORTED_KEYS = {"audio", "function_call", "image", "image_url", "images", "input_schema", "partial", "prefix"}


class SettingsModel(BaseModel):
    """A request, or a group of its settings. An unknown one is refused, unless it asks for nothing.

    Clients send a feature that they do not use as null, false or empty. A known setting that is null takes its default.
    """

    model_config = ConfigDict(strict=True, json_schema_extra={"additionalProperties": {"enum": _EMPTY_VALUES}})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        known = _keys_of(cls)
        for name, value in given.items():
            if name in known:
                continue
            is_harmless = _is_empty(value) and name not in _HINTS_EVEN_IF_EMPTY and not _meant_key(name, known)
            if not is_harmless:
                hint = _hint(name, value, known)
                raise ValueError(f"Seamline does not support the field {reprlib.repr(name)}. {hint}")
        return given


class ContentModel(BaseModel):
    """A message, a tool or a part of one. A key of its own is kept for the chat template, as in transformers."""

    model_config = ConfigDict(strict=True, extra="allow")
    keeps_other_keys: ClassVar[bool] = True  # false where the template never sees the object as it came

    @model_validator(mode="before")
    @classmethod
    def _filter_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = _keys_of(cls)
        kept = {}
        for name, value in given.items():
            if name not in known:
                if name in _BOOKKEEPING_KEYS or _is_empty(value):
                    continue
                meant = _meant_key(name, known)
                if meant:
                    raise ValueError(f"It has the key {reprlib.repr(name)}. Did you mean {meant}?")
                if name in _UNSUPPORTED_KEYS or not cls.keeps_other_keys:
                    raise ValueError(f"Seamline does not support the key {reprlib.repr(name)} here. Leave it out")
            kept[name] = value
        return kept


def expects(wanted: str, *, names_keys: bool = False) -> WrapValidator:
    """One error for a union, where pydantic would make one for each member.

    With `names_keys`, an error about a key of one of the value's items is passed on, since it says more.
    """

    def validate(value: object, validate_union: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate_union(value)
        except ValidationError as invalid:
            key_errors = [error for error in invalid.errors() if error["type"] == "value_error"]
            if names_keys and key_errors:
                index = next(part for part in key_errors[0]["loc"] if isinstance(part, int))
                raise ValueError(f"Part {index}: {_sentence(key_errors[0])}") from None
            raise ValueError(f"It cannot be {reprlib.repr(value)}. Use {wanted}") from None

    return WrapValidator(validate)


def describe_error(error: Any, path: Sequence[str | int]) -> tuple[str, str]:
    """One of pydantic's errors as a sentence such as `messages[0].role: Input should be ...`, and the field in it."""
    field = ""
    for part in path:
        field += f"[{part}]" if isinstance(part, int) else f".{part}"
    field = field.lstrip(".")
    return f"{field}: {_sentence(error)}" if field else _sentence(error), field


def _sentence(error: Any) -> str:
    message: str = error["msg"].removeprefix("Value error, ")
    return message if message.endswith((".", "?")) else f"{message}."


def _hint(name: str, value: object, known: frozenset[str]) -> str:
    if name == "do_sample" and value:
        return "Leave it out: any temperature above 0 samples"
    if name in _HINTS:
        return _HINTS[name]
    similar = difflib.get_close_matches(name[:_MAX_NAME_CHARACTERS].lower(), known, 1, cutoff=0.8)
    return f"Did you mean {similar[0]}?" if similar else "Leave it out"


def _is_empty(value: object) -> bool:
    """0 is not, although it equals false."""
    return any(type(value) is type(empty) and value == empty for empty in _EMPTY_VALUES)


@cache
def _keys_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _meant_key(name: str, known: frozenset[str]) -> str | None:
    """The known key of which `name` is a misspelling. A body can have a million keys, so each gets only a look-up."""
    return _misspellings(known).get(_normalized(name))


def _normalized(name: str) -> str:
    """`toolCalls`, `Tool-Call` and `tool_calls` all give `toolcall`."""
    return re.sub(r"[^a-z]", "", name[:_MAX_NAME_CHARACTERS].lower()).removesuffix("s")


@cache
def _misspellings(known: frozenset[str]) -> dict[str, str]:
    """To each key from its normalised name, also with a letter dropped, or swapped with the next."""
    table = {}
    for key in sorted(known):
        word = _normalized(key)
        if len(word) > 5:  # a short word is one letter from too many others
            for index, letter in enumerate(word):
                before, after = word[:index], word[index + 1 :]
                table[before + after] = key
                table[before + after[:1] + letter + after[1:]] = key
        table[word] = key
    return table
