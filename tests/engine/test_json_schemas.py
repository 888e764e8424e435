"""Schemas as pydantic and zod write them. Random weights fill them in, and pydantic or jsonschema judges the result."""

import enum
import json
from fractions import Fraction
from pathlib import Path
from typing import Annotated
from uuid import UUID

import jsonschema
import pydantic
import pytest
from pydantic import Field

# Random weights would seldom close a string or an array.
BRIEF = {"n": 6, "sampling_seed": 0, "max_new_tokens": 400, "logit_bias": {ord('"'): 4, ord("]"): 1, ord("}"): 1}}


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Everyday(pydantic.BaseModel):
    tags: set[str]
    path: Path
    id: pydantic.UUID4
    blob: bytes
    encoded: pydantic.Base64Bytes
    secret: pydantic.SecretStr
    address: pydantic.IPvAnyAddress
    ratio: Fraction


class Keyed(pydantic.BaseModel):
    by_colour: dict[Colour, bool]
    by_id: dict[UUID, bool]
    by_name: dict[Annotated[str, Field(min_length=2, max_length=3)], bool]
    colours: frozenset[Colour]


class Bounded(pydantic.BaseModel):
    int64: int = Field(ge=-(2**63), le=2**63 - 1)
    uint64: int = Field(ge=0, le=2**64 - 1)
    float64: float = Field(ge=-1.7976931348623157e308, le=1.7976931348623157e308)
    positive: float = Field(gt=1e-30, le=3.4e38)


def finished(engine, sampling):
    results = engine.generate("x", BRIEF | sampling)
    texts = [result["text"] for result in results if result["meta_info"]["finish_reason"]["type"] == "stop"]
    assert len(texts) >= 3
    return texts


@pytest.mark.parametrize("model", [Everyday, Keyed, Bounded])
@pytest.mark.parametrize("within_lark", [False, True], ids=["alone", "within a grammar"])
def test_pydantic_accepts_what_is_written_for_its_model(model, within_lark, byte_engine):
    schema = model.model_json_schema() | {"additionalProperties": False}
    spaceless = json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
    sampling = {"lark": f'start: "%json {{" %json {spaceless}'} if within_lark else {"json_schema": schema}
    for text in finished(byte_engine, sampling):
        answer = text.removeprefix("%json {")
        model.model_validate_json(answer)
        if model is not Everyday:  # whose set of strings may repeat one
            jsonschema.validate(json.loads(answer), schema)


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        {
            "type": "object",
            "propertyNames": {"enum": ["a", "b"]},
            "additionalProperties": {"const": 1},
            "required": ["b"],
        },
        {"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": {"const": 1}},
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d{0,2}\.?\d{0,2}$"},
        {"type": "string", "pattern": r"^(?=.*\d)(?=.*[A-Z])[a-zA-Z\d]{4}$"},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 2},
        {"type": "array", "maxItems": 1, "items": {"const": 1}, "uniqueItems": False, "unevaluatedItems": True},
        {"type": "object", "properties": {"a": {"const": 1}}, "unevaluatedProperties": False, "dependentRequired": {}},
        {"const": {"format": "path", "uniqueItems": True}, "then": False},
        {"type": "object", "properties": {"format": {"const": "path"}}, "required": ["format"], "maxProperties": 1},
    ],
    ids=json.dumps,
)
def test_jsonschema_accepts_what_is_written_for_a_rewritten_schema(schema, byte_engine):
    for text in finished(byte_engine, {"json_schema": schema}):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "string", "pattern": r"a(?!b)"}, "look-around"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "thing"}, "Invalid type"),
    ],
)
@pytest.mark.parametrize("within_lark", [False, True], ids=["alone", "within a grammar"])
def test_what_cannot_be_enforced_is_refused_by_the_name_of_its_field(field, cause, within_lark, byte_engine):
    line = {"properties": {"never": {"not": {}}, "code": field}}
    schema = {"properties": {"id": {"type": "integer"}, "lines": {"type": "array", "items": line}}}
    sampling = (
        {"lark": f"start: rule_0\nrule_0: %json {json.dumps(schema)}"} if within_lark else {"json_schema": schema}
    )
    with pytest.raises(ValueError, match=rf"'lines\[\]\.code'.*{cause}") as refusal:
        byte_engine.generate("x", sampling)
    assert "rule_0" not in str(refusal.value)
