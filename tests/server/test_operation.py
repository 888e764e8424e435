"""What an operator reads and sets: descriptions, metrics, the prefix cache, and the model's defaults."""

import json
import shutil

import openai
import pytest
from safetensors.torch import load_file, save_file

from seamline.cli.main import main
from tests.server import puppet
from tests.server.served import KEY, Served, until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def test_the_server_describes_its_model_flags_and_plan_but_not_its_key(server, model, capsys):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == ("puppet", puppet.CONTEXT)
    assert server.client.models.retrieve("puppet") == card
    with pytest.raises(openai.NotFoundError, match="has puppet"):
        server.client.models.retrieve("org/other")
    assert server.http.get("/model_info").json()["model_path"] == str(model)
    reply = server.http.get("/server_info")
    assert KEY not in reply.text + server.log
    assert (reply.json()["tp_size"], reply.json()["dtype"]) == (2, "float32")
    assert main(["plan", str(model), "--tp-size", "2", "--exact", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert all(reply.json()["plan"][key] == planned[key] for key in ("grid", "batches"))


def test_metrics_count_what_two_requests_did(server):
    server.await_load(0)
    server.http.post("/flush_cache")
    before = server.metrics()
    prompt = {"prompt": list(range(100)), "max_tokens": 5, "ignore_eos": True}
    list(server.complete(stream=True, **prompt))
    cached = server.complete(**prompt).usage.prompt_tokens_details.cached_tokens
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert 80 < cached < 100
    assert {name.removeprefix("sglang:"): value for name, value in grown.items()}.items() >= {
        "num_requests_total": 2,
        "num_aborted_requests_total": 0,
        "prompt_tokens_total": 200,
        "cached_tokens_total": cached,
        "generation_tokens_total": 10,
        "kv_evictable_tokens": cached,
        "num_used_tokens": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 2,
        "http_responses_total /v1/completions 200": 2,
        "seamline:steps_total": 10,
    }.items()
    first, each, whole = (
        grown[f"sglang:{name}_seconds_sum"]
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < first < whole == pytest.approx(first + 4 * each)
    assert sum(value for name, value in grown.items() if name.startswith("seamline:collective_bytes_total")) > 0
    server.http.post("/flush_cache")
    assert server.complete(**prompt).usage.prompt_tokens_details.cached_tokens == 0


def test_a_long_prefill_lets_a_stream_advance_after_every_chunk(server):
    """One step serves both, so the two together take only as many steps as the stream alone."""
    server.await_load(0)
    steps, tokens = server.metrics()["seamline:steps_total"], 40
    params = [GREEDY | {"max_new_tokens": count} for count in (tokens, 1)]
    server.generate(input_ids=[[9], [8] * 2000], sampling_params=params)
    assert server.metrics()["seamline:steps_total"] - steps == tokens


def test_the_models_defaults_hold_unless_a_request_says_otherwise_and_a_nan_fails_one_request(tiny, tmp_path):
    model = puppet.write(tiny("llama"), tmp_path, temperature=0.7, top_k=1)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ord("Z")] = float("nan")
    save_file(tensors, model / "spoilt")
    shutil.move(model / "spoilt", model / "model.safetensors")
    with Served(model) as server:
        fields = {"n": 4, "max_tokens": 6, "logit_bias": {ord("Z"): -100}}
        assert len({choice.text for choice in server.complete(**fields).choices}) == 1
        assert len({choice.message.content for choice in server.chat(**fields).choices}) == 1
        assert len({choice.text for choice in server.complete(top_k=-1, seed=0, **fields).choices}) == 4
        with pytest.raises(openai.UnprocessableEntityError, match="not finite"):
            server.complete("Z", logprobs=1)
        assert server.generate(text="Z")["meta_info"]["finish_reason"]["type"] == "abort"
        assert server.complete(**fields).choices


@pytest.fixture(scope="module")
def recurrent(tiny):
    """Two DP groups of a model with recurrent state. It has no tokenizer."""
    flags = ("--tp-size", 2, "--attn-dp-size", 2, "--exact", "--chunked-prefill-size", 16, "--transport", "local")
    with Served(tiny("falcon_h1"), *flags) as server:
        yield server


def scored(server, prompt):
    meta = server.generate(input_ids=prompt, sampling_params=GREEDY, return_logprob=True)["meta_info"]
    return meta["output_token_logprobs"], meta["cached_tokens"]


def test_a_recurrent_prefix_is_found_in_whichever_group_holds_it(recurrent):
    prompts = [[first + place % 50 for place in range(200)] for first in (10, 100)]
    cold = recurrent.generate(input_ids=prompts, sampling_params=GREEDY, return_logprob=True)  # one in each group
    for prompt, result in zip(prompts, cold, strict=True):
        logprobs, cached = scored(recurrent, prompt)
        assert (logprobs, result["meta_info"]["cached_tokens"]) == (result["meta_info"]["output_token_logprobs"], 0)
        assert cached >= 128
        assert recurrent.complete(prompt).usage.prompt_tokens_details.cached_tokens == cached


def test_a_recurrent_prompt_cancelled_in_its_prefill_leaves_no_stale_state(recurrent):
    prompt = [10 + place % 200 for place in range(900)]
    fresh, _ = scored(recurrent, prompt)
    for delay in (0, 3, 20):  # in steps; the prefill has 57
        recurrent.http.post("/flush_cache")
        steps = recurrent.metrics()["seamline:steps_total"] + delay
        with recurrent.send({"prompt": prompt, "max_tokens": 100, "ignore_eos": True}):
            until(lambda steps=steps: recurrent.metrics()["seamline:steps_total"] > steps)
        assert scored(recurrent, prompt)[0] == fresh


def test_without_a_tokenizer_ids_are_served_and_text_is_refused(recurrent):
    tokens = recurrent.complete([20, 21], echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens
    assert tokens == ["token_id:20", "token_id:21"]
    for ask in (recurrent.complete, recurrent.chat):
        with pytest.raises(openai.BadRequestError, match="need a tokenizer"):
            ask("Hello")
