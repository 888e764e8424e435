"""Rules for the values that users give: flags, sampling keys, config keys and the figures of a hardware profile.

A rule accepts some values, and says in words which. `check` returns the value as a plain Python one, or refuses it:

    Integer(minimum=1, maximum=8).check("n", 9)  # InputError: n cannot be 9. Use a whole number from 1 to 8.

This module is pure, so every layer may import it.
"""

import math
import reprlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

from seamline.errors import InputError

T = TypeVar("T")

MAX_INTEGER = 2**63
MAX_FLOAT = sys.float_info.max


def short_repr(value: object) -> str:
    """A value as Python writes it, cut to fit in a message."""
    if isinstance(value, int) and value.bit_length() > 256:  # Python will not print a very long number
        return "so large"
    return reprlib.repr(value)


def invalid(
    name: str,
    value: object,
    wanted: str,
    *,
    error: type[InputError] = InputError,
    remedy: str = "",
    show: Callable[[object], str] = short_repr,
) -> InputError:
    """The error for a wrong value. `remedy` is a further sentence, and `show` writes the value as its source would."""
    refusal = error(f"{name} cannot be {show(value)}. Use {wanted}. {remedy}".rstrip())
    refusal.param = name
    return refusal


@contextmanager
def error_prefix(subject: str | None) -> Iterator[None]:
    """An `InputError` within the block says which of several things it is about, as in `Prompt 3: ...`."""
    try:
        yield
    except InputError as error:
        if not subject:
            raise
        prefixed = type(error)(f"{subject}: {error}")
        prefixed.param = error.param
        raise prefixed from None


def one_of(options: Iterable[object]) -> str:
    """`1, 2 or 3`."""
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


class Rule(ABC, Generic[T]):
    @property
    @abstractmethod
    def wanted(self) -> str:
        """The accepted values in words, to follow "Use"."""

    @abstractmethod
    def accepts(self, value: Any) -> bool: ...

    def convert(self, value: Any) -> T:
        """An accepted value as a plain Python one."""
        plain: T = value
        return plain

    def check(
        self,
        name: str,
        value: object,
        *,
        error: type[InputError] = InputError,
        remedy: str = "",
        show: Callable[[object], str] = short_repr,
    ) -> T:
        """The converted value. Raises what `invalid` makes of any that is not accepted."""
        if not self.accepts(value):
            raise invalid(name, value, self.wanted, error=error, remedy=remedy, show=show)
        return self.convert(value)


@dataclass(frozen=True)
class Integer(Rule[int]):
    """A whole number from `minimum` to `maximum`, inclusive. True and false are not numbers."""

    minimum: int
    maximum: float = MAX_INTEGER
    allow_float: bool = False  # whether 8.0 counts, as it must in a model's config

    @property
    def wanted(self) -> str:
        if self.maximum in (MAX_INTEGER, math.inf):
            return f"a whole number, at least {self.minimum}"
        return f"a whole number from {self.minimum} to {int(self.maximum)}"

    def accepts(self, value: Any) -> bool:
        if isinstance(value, float):
            is_whole = self.allow_float and value.is_integer()
        else:
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        return is_whole and self.minimum <= int(value) <= self.maximum

    def convert(self, value: Any) -> int:
        return int(value)


@dataclass(frozen=True)
class Number(Rule[float]):
    """A number from `minimum` to `maximum`, inclusive. It is never NaN, and infinite only if a bound is."""

    minimum: float = -MAX_FLOAT
    maximum: float = MAX_FLOAT

    @property
    def wanted(self) -> str:
        if self.maximum < MAX_FLOAT:
            return f"a number from {self.minimum:g} to {self.maximum:g}"
        if self.minimum > -MAX_FLOAT:
            return f"a number, at least {self.minimum:g}"
        return "a finite number"

    def accepts(self, value: Any) -> bool:
        if not isinstance(value, Real) or isinstance(value, bool):
            return False
        try:
            return self.minimum <= float(value) <= self.maximum
        except OverflowError:  # an int beyond every float
            return False

    def convert(self, value: Any) -> float:
        return float(value)


@dataclass(frozen=True)
class Boolean(Rule[bool]):
    allow_number: bool = False  # whether 0 and 1 count, as they must in a model's config

    @property
    def wanted(self) -> str:
        return "true or false"

    def accepts(self, value: Any) -> bool:
        if isinstance(value, bool):
            return True
        return self.allow_number and isinstance(value, (int, float)) and value in (0, 1)

    def convert(self, value: Any) -> bool:
        return bool(value)


@dataclass(frozen=True)
class Text(Rule[str]):
    """Any string, such as a path. Text for a tokenizer goes through `unicode_text`."""

    @property
    def wanted(self) -> str:
        return "text"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str)


@dataclass(frozen=True)
class Choice(Rule[str]):
    options: Collection[str]

    @property
    def wanted(self) -> str:
        return one_of(self.options)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.options


@dataclass(frozen=True)
class ListOf(Rule[tuple[T, ...]]):
    """A list or a tuple, perhaps empty, whose items all follow one rule."""

    item: Rule[T]

    @property
    def wanted(self) -> str:
        return f"a list in which each item is {self.item.wanted}"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, (list, tuple)) and all(map(self.item.accepts, value))

    def convert(self, value: Any) -> tuple[T, ...]:
        return tuple(map(self.item.convert, value))


@dataclass(frozen=True)
class TokenId(Rule[int]):
    vocab_size: int

    @property
    def wanted(self) -> str:
        return f"a token id within the model's vocabulary, from 0 to {self.vocab_size - 1}"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < self.vocab_size

    def convert(self, value: Any) -> int:
        return int(value)


BOOLEAN = Boolean()
TEXT = Text()


def unicode_text(name: str, value: object) -> str:
    """Text that UTF-8 can encode, which is all that a tokenizer takes."""
    text = TEXT.check(name, value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds a lone surrogate, U+{ord(text[error.start]):04X}, at character {error.start}. "
            "Give valid Unicode; bytes that are not UTF-8 often end up so."
        ) from None
    return text


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    """A list, an array or a tensor of token ids. The error for a wrong one gives its index."""
    ids = array_to_list(value)
    if not isinstance(ids, (list, tuple, range)):
        raise invalid(name, ids, "a list of token ids")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return list(ids)  # the common case, without a Python call for each id
    rule = TokenId(vocab_size)
    return [rule.check(f"{name}[{index}]", item) for index, item in enumerate(ids)]


def array_to_list(value: object) -> object:
    """An array or a tensor as a list; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value
