"""Checks on the values in a request. Each returns a plain Python value, or says what it wanted."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from seamline.errors import InputError


def refusal(name: str, value: object, wanted: str) -> InputError:
    too_long = isinstance(value, int) and value.bit_length() > 256  # Python will not print a very long number
    return InputError(f"{name} cannot be {'so large' if too_long else reprlib.repr(value)}. Use {wanted}.")


@contextmanager
def about(subject: str | None) -> Iterator[None]:
    """A refusal within the block says which of several things it is about."""
    try:
        yield
    except InputError as error:
        raise (type(error)(f"{subject}: {error}") if subject else error) from None


def whole(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= (2**63 if most is None else most):
            return number
    bounds = f", at least {least}" if most is None else f" from {least} to {most}"
    raise refusal(name, value, f"a whole number{bounds}")


def real(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and not value < least and value <= most:
        return float(value)
    raise refusal(name, value, f"a number from {least:g} to {most:g}")


def boolean(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise refusal(name, value, "true or false")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(name, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds a lone surrogate, U+{ord(value[error.start]):04X}, at character {error.start}. "
            "Give valid Unicode; bytes that are not UTF-8 often end up so."
        ) from None
    return value


def plain(value: object) -> object:
    """An array or a tensor as a list; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def token_ids(name: str, value: object, vocabulary: int) -> list[int]:
    value = plain(value)
    if not isinstance(value, (list, tuple, range)):
        raise refusal(name, value, "a list of token ids")
    if set(map(type, value)) == {int} and min(value) >= 0 and max(value) < vocabulary:
        return list(value)  # the common case, without a Python call for each id
    return [token_id(f"{name}[{index}]", item, vocabulary) for index, item in enumerate(value)]


def token_id(name: str, value: object, vocabulary: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < vocabulary:
        return int(value)
    raise refusal(name, value, f"a token id within the model's vocabulary, from 0 to {vocabulary - 1}")
