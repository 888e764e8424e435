"""What becomes of a key that a request's schema does not have. None that asks for something is passed over."""

import difflib
import re
import reprlib
from collections.abc import Collection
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
List = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would each get a complaint

_EMPTY: list[Any] = [None, False, "", [], {}]
_ON_CHATS = "It is a field of /v1/chat/completions"
_ON_GENERATE = "It belongs in sampling_params"
# Other servers' fields, for which false or empty is a wish too, and how to make that wish here.
_NEVER_EMPTY = {
    "do_sample": "Use temperature 0",
    **dict.fromkeys(("think", "thinking", "reasoning"), "Use enable_thinking in a chat"),
    **dict.fromkeys(("add_bos_token", "add_bos", "add_special"), "Use add_special_tokens"),
    **dict.fromkeys(("enable_thinking", "add_generation_prompt", "include_reasoning"), _ON_CHATS),
    **dict.fromkeys(("use_chat_template", "apply_chat_template"), "Use /v1/completions"),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), "Use json_schema or regex"),
    **dict.fromkeys(("allowed_token_ids", "detokenize", "parse_special", "web_search_options"), "Leave it out"),
    "skip_special_tokens": _ON_GENERATE,
}
_INSTEAD = _NEVER_EMPTY | {
    "functions": "Use tools",
    "function_call": "Use tool_choice",
    "include_stop_str_in_output": "Use no_stop_trim",
    **dict.fromkeys(("temperature", "top_p", "top_k", "n", "stop", "json_schema", "regex"), _ON_GENERATE),
}
# Keys that clients and their libraries keep for themselves.
_BOOKKEEPING = {
    *("annotations", "cache_control", "format", "id", "index", "parsed", "parsed_arguments", "uuid"),
    *("prompt_cache_breakpoint", "provider_specific_fields"),
}
# Keys by which other servers take a message's or a tool's substance, where no template would look for it.
_ELSEWHERE = {"audio", "function_call", "image", "image_url", "images", "input_schema", "partial", "prefix"}


def described(wanted: str) -> WrapValidator:
    """One complaint for a union, where pydantic would make one for each member."""

    def validate(value: object, inner: ValidatorFunctionWrapHandler) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(f"It cannot be {reprlib.repr(value)}. Use {wanted}") from None

    return WrapValidator(validate)


def first_complaint(error: Any, path: Any) -> tuple[str, str]:
    """One of pydantic's errors as a sentence such as `messages[0].role: Input should be ...`, and the field in it."""
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{field}: {message}." if field else f"{message}.", field


class Settings(BaseModel):
    """A request, or a group of its settings. An unknown one is refused, unless it asks for nothing.

    Clients send a feature that they do not use as null, false or empty. A known setting that is null takes its default.
    """

    model_config = ConfigDict(strict=True, json_schema_extra={"additionalProperties": {"enum": _EMPTY}})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = _keys_of(cls)
        for name, value in given.items():
            if name in known or value is None:
                continue
            if not _is_empty(value) or name in _NEVER_EMPTY or _folded(name) in _misspellings(known):
                close = difflib.get_close_matches(name[:100].lower(), known, 1, cutoff=0.8)
                hint = _INSTEAD.get(name) or (f"Did you mean {close[0]}?" if close else "Leave it out")
                raise ValueError(f"Seamline does not support the field {reprlib.repr(name)}. {hint}")
        return {name: value for name, value in given.items() if value is not None}


class Content(BaseModel):
    """A message, a tool or a part of one. A key of its own is kept for the chat template, as in transformers."""

    model_config = ConfigDict(strict=True, extra="allow")
    keeps_other_keys: ClassVar[bool] = True  # false where the template never sees the object as it came

    @model_validator(mode="before")
    @classmethod
    def _sort_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = _keys_of(cls), {}
        for name, value in given.items():
            if name in known:
                kept[name] = value
            elif name in _BOOKKEEPING or _is_empty(value):
                continue
            elif meant := _misspellings(known).get(_folded(name)):
                raise ValueError(f"It has the key {reprlib.repr(name)}. Did you mean {meant}?")
            elif name in _ELSEWHERE or not cls.keeps_other_keys:
                raise ValueError(f"Seamline does not support the key {reprlib.repr(name)} here. Leave it out")
            else:
                kept[name] = value
        return kept


def _is_empty(value: object) -> bool:
    return any(type(value) is type(empty) and value == empty for empty in _EMPTY)


@cache
def _keys_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _folded(name: str) -> str:
    """`toolCalls`, `Tool-Call` and `tool_calls` fold to the same."""
    return re.sub(r"[^a-z]", "", name[:100].lower()).removesuffix("s")


@cache
def _misspellings(known: Collection[str]) -> dict[str, str]:
    """From a folded name to the key that it nearly is. A body can have a million keys, so each gets only a look-up."""
    table = {}
    for key in sorted(known):
        word = _folded(key)
        for at in range(len(word) if len(word) > 5 else 0):  # a short word is one letter from too many others
            table[word[:at] + word[at + 1 :]] = key
            table[word[:at] + word[at + 1 : at + 2] + word[at] + word[at + 2 :]] = key
        table[word] = key
    return table
