"""A model's default lengths, stops and bans hold for free text, and yield to a grammar or a forced call."""

import json

import pytest

from tests.server import puppet
from tests.server.in_process import client_of, engine_of
from tests.server.puppet import EOS, say
from tests.server.served import WEATHER

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": False}
# Each of these alone would spoil the answer "Yeees", or a call.
GENERATION_CONFIG = {
    "min_new_tokens": 7,
    "max_new_tokens": 9,
    "stop_strings": ["ee", "two", "city"],
    "suppress_tokens": [ord("s")],
    "begin_suppress_tokens": [ord("Y")],
    "bad_words_ids": [[*b"Ye"]],
    "no_repeat_ngram_size": 2,
}


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    model = puppet.write(tiny("llama"), tmp_path_factory.mktemp("defaults"), **GENERATION_CONFIG)
    with engine_of(model) as engine, client_of(engine) as entered:
        yield entered


def complete(client, **fields):
    return client.post("/v1/completions", json={"prompt": "Hi"} | fields).raise_for_status().json()


def chat(client, **fields):
    return client.post("/v1/chat/completions", json=CHAT | fields).raise_for_status().json()["choices"][0]


def test_they_hold_for_free_text(client):
    assert complete(client, **say("stop"))["choices"][0]["text"] == "one "
    assert complete(client, logit_bias={EOS: 100}, seed=0)["usage"]["completion_tokens"] == 8
    assert complete(client, ignore_eos=True, seed=0)["usage"]["completion_tokens"] == 9


def test_they_yield_to_a_grammar(client):
    assert complete(client, regex="Yeees")["choices"][0]["text"] == "Yeees"
    assert chat(client, regex="Yeees")["message"]["content"] == "Yeees"
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "Yeees, two cities"}}}
    assert chat(client, response_format=schema)["message"]["content"] == '"Yeees, two cities"'


def test_they_yield_to_a_forced_call(client):
    choice = chat(client, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Rome")


def test_a_requests_own_stop_and_length_do_not_yield(client):
    assert complete(client, regex="Yeees", stop="s")["choices"][0]["text"] == "Yeee"
    assert chat(client, regex="Yeees", max_tokens=2)["message"]["content"] == "Ye"
