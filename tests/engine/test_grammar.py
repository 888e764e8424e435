import json
import math
import random
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import seamline
from seamline.engine.requests import grammar_precheck
from seamline.engine.requests.grammar_matcher import GrammarMatcher
from seamline.engine.requests.sampling_params import MAX_GRAMMAR_CHARACTERS
from tests.engine.byte_model import BOS
from tests.support.drafts import steered

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PATTERN = r"(yes|no), [0-9]{2,5}"
EXPLOSIVE = {"regex": "abc((.{1,999}){1,999}){1,999}", "sampling_seed": 0}  # a rare seed ends it in time
FREE = {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_random_weights_write_json_that_fits_the_schema(schema, byte_engine):
    results = byte_engine.generate("x", {"json_schema": schema, "n": 12, "sampling_seed": 0, "ignore_eos": True})
    for result in results:
        jsonschema.validate(json.loads(result["text"]), SCHEMA)
        assert result["meta_info"]["finish_reason"]["type"] == "stop"
    assert len({result["text"] for result in results}) > 6


def test_a_lark_grammar_joins_special_tokens_text_and_json(byte_engine):
    result = byte_engine.generate("x", {"lark": 'start: <s> "call " %json {"type": "boolean"}'})
    assert result["output_ids"][0] == BOS
    assert result["text"] in ("call true", "call false")


@pytest.mark.parametrize(
    "flags",
    [
        {"kernels": "reference"},
        {"tp_size": 2, "attn_dp_size": 2, "transport": "shm"},
        {"pp_size": 2, "transport": "gloo"},
    ],
    ids=["reference", "shm", "gloo"],
)
def test_the_mask_reaches_every_sampler_and_survives_preemption(flags, byte_folder):
    pattern = r"[a-c]{20}-[0-9]{20}"
    with seamline.Engine(byte_folder, load_format="dummy", max_total_tokens=64, **flags) as engine:
        results = engine.generate("x", {"regex": pattern, "n": 4})
        assert engine.stats().preemptions
    assert all(re.fullmatch(pattern, result["text"]) for result in results)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_drafts_change_no_bit_of_an_answer_with_a_grammar(algorithm, byte_engine, byte_folder):
    """Some guesses are right, some are wrong, and some are forbidden. The cache is so small that requests preempt."""
    grammars = [{"json_schema": SCHEMA}, {"regex": PATTERN}, {"regex": "[ab]{40}"}]
    samplings = [grammar | {"sampling_seed": seed, "max_new_tokens": 60} for grammar in grammars for seed in range(3)]

    def ask(engine):
        results = engine.generate(["x"] * len(samplings), samplings, return_logprob=True)
        return [(each["meta_info"]["output_token_logprobs"], each["meta_info"]["finish_reason"]) for each in results]

    plain = ask(byte_engine)
    assert {finish["type"] for _, finish in plain} == {"stop"}
    texts = [[BOS, ord("x"), *(token for _, token, _ in entries)] for entries, _ in plain]
    flags = {"load_format": "dummy", "exact": True, "max_total_tokens": 64, "threads": 1}
    flags["speculative_draft_model_path"] = None if algorithm == "NGRAM" else byte_folder
    with (
        steered(texts, random.Random(0)),
        seamline.Engine(byte_folder, speculative_algorithm=algorithm, **flags) as engine,
    ):
        assert ask(engine) == plain
        stats = engine.stats()
        failed = engine.generate("x", EXPLOSIVE)["meta_info"]["finish_reason"]
    assert "The grammar failed" in failed["message"]
    assert stats.preemptions
    assert 40 < stats.accepted_tokens < stats.drafted_tokens


def chain_of_references(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"json_schema": "{"}, "json_schema cannot be compiled: Expecting"),
        ({"json_schema": {"type": "thing"}}, "Invalid type: thing"),
        ({"json_schema": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json_schema": {"const": {1, 2}}}, "cannot be written as JSON"),
        ({"json_schema": 3}, "json_schema cannot be 3"),
        ({"json_schema": chain_of_references(3500)}, "nests too deeply"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a" * (MAX_GRAMMAR_CHARACTERS + 1)}, f"at most {MAX_GRAMMAR_CHARACTERS}"),
        ({"lark": "start: <unknown>"}, "unknown special token"),
        ({"lark": "start: start"}, "lark cannot be compiled"),
        ({"regex": "a", "json_schema": {}}, "cannot both hold"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(sampling, cause, byte_engine):
    with pytest.raises(ValueError, match=cause) as refusal:
        byte_engine.generate("x", sampling)
    assert len(str(refusal.value)) < 400


def test_a_grammar_that_fails_midway_ends_only_its_own_request(byte_engine):
    failed, free, bound = byte_engine.generate(["x"] * 3, [EXPLOSIVE, FREE, {"regex": PATTERN}])
    assert failed["meta_info"]["finish_reason"]["type"] == "abort"
    assert "The grammar failed" in failed["meta_info"]["finish_reason"]["message"]
    assert free == byte_engine.generate("x", FREE)
    assert re.fullmatch(PATTERN, bound["text"])


def test_a_request_that_exhausts_a_grammar_spoils_it_for_no_other(byte_engine):
    """Only after a "b" is it hard. The first call's two requests share one lexer, and the second call's comes later."""
    grammar = {"regex": f"#[0-9]{{200}}|b{EXPLOSIVE['regex']}", "sampling_seed": 0, "max_new_tokens": 250}
    hard, easy = (grammar | {"logit_bias": {ord(letter): -math.inf}} for letter in "#b")
    failed, beside = byte_engine.generate(["x", "x"], [hard, easy])
    assert failed["meta_info"]["finish_reason"]["type"] == "abort"
    assert re.fullmatch("#[0-9]{200}", beside["text"])
    assert byte_engine.generate("x", easy)["text"] == beside["text"]


def test_a_slow_mask_holds_up_only_its_own_request(byte_engine, monkeypatch):
    others_are_done, compute = threading.Event(), GrammarMatcher._compute_masks
    monkeypatch.setattr(
        GrammarMatcher, "_compute_masks", lambda *arguments: others_are_done.wait(30) and compute(*arguments)
    )
    results = byte_engine.run(byte_engine.prepare(["x", "x"], [{"regex": PATTERN}, FREE]))
    assert next(results)["index"] == 1
    others_are_done.set()
    assert re.fullmatch(PATTERN, next(results)["text"])


@pytest.fixture
def trials(monkeypatch):
    """The grammars that have been given a process. To save time, none really gets one."""
    tried = []
    monkeypatch.setattr(grammar_precheck, "first_fault", lambda sources: tried.extend(sources) or time.sleep(0.005))
    return tried


def test_many_schemas_in_turn_are_each_compiled_once(byte_engine, trials):
    for _ in range(2):
        for number in range(100):
            assert byte_engine.generate("x", {"json_schema": {"const": number}})["text"] == str(number)
    assert len(trials) == 100


def test_a_new_schema_from_many_clients_at_once_is_compiled_once(byte_engine, trials):
    with ThreadPoolExecutor(50) as clients:
        results = clients.map(lambda _: byte_engine.generate("x", {"json_schema": {"const": "new"}}), range(50))
        assert {result["text"] for result in results} == {'"new"'}
    assert len(trials) == 1


def test_a_thread_that_outlives_the_main_thread_gets_its_grammar(byte_folder):
    script = f"""
import asyncio, threading, seamline
engine = seamline.Engine({str(byte_folder)!r}, load_format="dummy")
def work():
    threading.main_thread().join()
    print(engine.generate("x", {{"regex": "late"}})["text"])
    print(asyncio.run(engine.async_generate("x", {{"regex": "later"}}))["text"])
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["late", "later"], done.stderr
