"""The rules for users' values."""

import json
import math

import numpy as np
import pytest

from seamline.errors import CheckpointError, InputError
from seamline.values import BOOLEAN, TEXT, Boolean, Choice, Integer, ListOf, Number, error_prefix, token_ids

ACCEPTED = [
    (Integer(1, 8), 8, 8),
    (Integer(1, 8), np.int64(1), 1),
    (Integer(1, 8, allow_float=True), 8.0, 8),
    (Integer(0, math.inf), 2**70, 2**70),
    (Number(0, 1), 1, 1.0),
    (Number(0, math.inf), math.inf, math.inf),
    (Boolean(allow_number=True), 1, True),
    (Choice(("a", "b")), "b", "b"),
    (ListOf(Number()), [1, 2.5], (1.0, 2.5)),
]
REFUSED = [
    (Integer(1, 8), [0, 9, 8.0, True, "1", None], "a whole number from 1 to 8"),
    (Integer(0), [-1, 10**5000], "a whole number, at least 0"),
    (Integer(1, 8, allow_float=True), [1.5, math.nan, math.inf], "a whole number from 1 to 8"),
    (Number(0, 1), [-0.1, math.nan, True], "a number from 0 to 1"),
    (Number(0, math.inf), [math.nan, 10**400], "a number, at least 0"),
    (Number(), [math.inf, -math.inf, math.nan, 10**400], "a finite number"),
    (BOOLEAN, [1, "true"], "true or false"),
    (Boolean(allow_number=True), [2, []], "true or false"),
    (TEXT, [b"a"], "text"),
    (Choice({"a": 0, "b": 1}), ["c", []], "a or b"),
    (ListOf(TEXT), ["ab", ["a", 1]], "a list in which each item is text"),
]


@pytest.mark.parametrize(("rule", "given", "plain"), ACCEPTED)
def test_an_accepted_value_comes_back_as_a_plain_one(rule, given, plain):
    checked = rule.check("size", given)
    assert (checked, type(checked)) == (plain, type(plain))


@pytest.mark.parametrize(("rule", "wrong_values", "wanted"), REFUSED)
def test_a_refusal_names_the_value_and_says_what_is_wanted(rule, wrong_values, wanted):
    for value in wrong_values:
        with pytest.raises(InputError, match=rf"^size cannot be .+\. Use {wanted}\.$"):
            rule.check("size", value)


def test_a_file_brings_its_own_error_remedy_and_notation():
    with pytest.raises(CheckpointError) as caught, error_prefix("config.json"):
        Integer(1).check("heads", True, error=CheckpointError, remedy="Correct it.", show=json.dumps)
    assert str(caught.value) == "config.json: heads cannot be true. Use a whole number, at least 1. Correct it."
    assert caught.value.param == "heads"


def test_a_wrong_token_id_is_named_by_its_index():
    assert token_ids("ids", np.arange(3), 3) == [0, 1, 2]
    with pytest.raises(InputError, match=r"ids\[1\] cannot be 3. Use a token id .* from 0 to 2"):
        token_ids("ids", [0, 3], 3)
