"""The context, and replies with many logprobs."""

import asyncio

import pytest

from seamline.server.responses import BYTES_PER_TURN, send_events
from tests.server.in_process import client_of, engine_of
from tests.server.puppet import EOS
from tests.server.served import events

LONG_CONTEXT = 1 << 18


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


@pytest.mark.parametrize("flags", [{"context_length": 64}, {"max_total_tokens": 64}], ids=["context", "cache"])
def test_what_exceeds_the_listed_length_gets_openais_code_and_what_fits_it_is_served(model, flags):
    with engine_of(model, **flags) as engine:
        client = client_of(engine)
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        for prompt, new in ((63, 1), (1, 63), (64, 0)):
            body = {"prompt": [5] * prompt, "max_tokens": new, "ignore_eos": True}
            assert client.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 64
        tools = {"tools": [{"function": {"name": "f"}}], "response_format": {"type": "json_object"}}
        for path, body in [
            ("/v1/completions", {"prompt": [5] * 65}),
            ("/v1/completions", {"prompt": ["a", "a" * 100], "stream": True}),
            ("/v1/completions", {"prompt": "a", "max_tokens": 100}),
            ("/v1/completions", {"prompt": "a" * 100_000}),
            ("/v1/chat/completions", chat("a" * 100)),
            ("/v1/chat/completions", chat("a" * 100, **tools)),
            ("/v1/chat/completions", chat("a" * 100_000, stream=True)),
            ("/v1/chat/completions", chat("a", max_completion_tokens=100)),
            ("/generate", {"text": ["a", "a" * 100]}),
        ]:
            reply = client.post(path, json=body)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
            assert "This model's maximum context length is 64 tokens" in reply.text  # what LiteLLM looks for


def test_twenty_top_logprobs_are_served_on_a_long_context_with_or_without_max_tokens(model):
    longer = {"json_model_override_args": f'{{"max_position_embeddings": {LONG_CONTEXT}}}'}
    with engine_of(model, max_total_tokens=LONG_CONTEXT, **longer) as engine:
        client = client_of(engine)
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == LONG_CONTEXT
        body = chat("Hi", logprobs=True, top_logprobs=20, logit_bias={EOS: 100})
        for fields in ({}, {"n": 8}, {"top_logprobs": 128}, {"max_tokens": LONG_CONTEXT - 100}):
            choice = client.post("/v1/chat/completions", json=body | fields).raise_for_status().json()["choices"][0]
            assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == (body | fields)["top_logprobs"]


def test_a_stream_of_deltas_sends_each_logprob_once(client):
    params = {"max_new_tokens": 50, "ignore_eos": True}
    body = {"text": "a", "sampling_params": params, "top_logprobs_num": 20, "return_logprob": True, "stream": True}
    deltas = events(client.post("/generate", json=body | {"incremental_streaming_output": True}))
    assert [len(delta["meta_info"]["output_top_logprobs"]) for delta in deltas] == [1] * 50


def test_a_stream_with_a_backlog_of_large_events_gives_way_after_each():
    """Neither its results nor its socket ever make it wait, so nothing else would let another client in."""
    turns = []

    class Large:
        def events(self, result):
            return ["a" * BYTES_PER_TURN]

        def last_events(self):
            return []

    async def backlog():
        for _ in range(5):
            yield {}

    async def send(message):
        turns.append("large")

    async def other():
        for _ in range(5):
            turns.append("other")
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(send_events(Large(), backlog(), send), other())

    asyncio.run(both())
    assert turns[1:-1] == ["large", "other"] * 5
