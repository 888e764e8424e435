"""`/v1/completions` and `/generate`, against transformers' logits and OpenAI's own types."""

import openai
import pytest
from openai.types import Completion

from tests.server.puppet import BOS, END_OF_TURN, EOS, IDS, say
from tests.server.served import events, strict_json

PROMPT = "The quick brown fox jumps over the lazy dog, twice: é😀"
PROMPT_IDS = [BOS, *PROMPT.encode()]


def close(values):
    return pytest.approx(values, abs=2e-4)


def streamed_texts(server, **fields):
    return [chunk.choices[0].text for chunk in server.complete(stream=True, **fields)]


def test_a_reply_fits_openais_types_and_defaults(server):
    body = server.http.post("/v1/completions", json={"model": "any", "prompt": "Hi", "ignore_eos": True}).json()
    reply = Completion.model_validate(body, strict=True)
    assert (reply.model, reply.id[:5], reply.choices[0].finish_reason) == ("puppet", "cmpl-", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 16, 19)


def test_generate_decodes_as_transformers_does(server, reference):
    params = {"temperature": 0, "max_new_tokens": 8}
    result = server.generate(text=PROMPT, sampling_params=params, return_logprob=True, top_logprobs_num=3)
    expected = reference(PROMPT_IDS + result["output_ids"])[len(PROMPT_IDS) - 1 : -1].topk(3)
    assert result["output_ids"] == expected.indices[:, 0].tolist()
    for top, values in zip(result["meta_info"]["output_top_logprobs"], expected.values.tolist(), strict=True):
        assert [entry[0] for entry in top] == close(values)
    assert server.complete(PROMPT, temperature=0, max_tokens=8).choices[0].text == result["text"]


def test_generate_takes_batches_and_streams_everything_so_far(server):
    params = [{"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True} for tokens in (3, 5)]
    body = {"input_ids": [[1, 2], [3]], "sampling_params": params, "lora_path": None, "return_routed_experts": False}
    whole = server.generate(**body)
    streamed = events(server.http.post("/generate", json=body | {"stream": True}))
    for index, result in enumerate(whole):
        ids = [event["output_ids"] for event in streamed if event["index"] == index]
        assert ids == [result["output_ids"][: count + 1] for count in range(params[index]["max_new_tokens"])]


def test_echo_scores_each_prompt_token_even_when_the_prompt_is_cached(server, reference):
    expected = reference(PROMPT_IDS)[range(len(PROMPT_IDS) - 1), PROMPT_IDS[1:]].tolist()
    server.http.post("/flush_cache")
    for _ in range(2):
        choice = server.complete(PROMPT, echo=True, logprobs=1, max_tokens=0).choices[0]
        scores = choice.logprobs
        assert (choice.text, scores.token_logprobs[0], scores.top_logprobs[0]) == (PROMPT, None, None)
        assert scores.token_logprobs[1:] == close(expected)
        assert server.complete(PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0
    assert scores.tokens[:2] + scores.tokens[-1:] == ["<s>", "T", "bytes:\\x80"]
    assert scores.text_offset[:3] + scores.text_offset[-6:] == [0, 0, 1, 52, 52, 53, 53, 53, 53]


def test_a_stream_joins_to_the_whole_reply_with_its_logprobs_and_usage(server):
    body = {"prompt": [[40, 41], [42, 43, 44]], "n": 2, "seed": 7, "echo": True, "logprobs": 2, "max_tokens": 9}
    whole = server.http.post("/v1/completions", json=body).json()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.http.post("/v1/completions", json=body | options))
    assert (last["choices"], last["usage"], whole["usage"]["prompt_tokens"]) == ([], whole["usage"], 5)
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    assert [choice["text"][:2] for choice in whole["choices"]] == ["()", "()", "*+", "*+"]
    for index, choice in enumerate(whole["choices"]):
        pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [choice["finish_reason"]]
        for key, values in choice["logprobs"].items():
            assert [value for piece in pieces for value in piece["logprobs"][key]] == values


def test_a_seed_repeats_its_choices_which_differ_from_each_other(server):
    def texts(seed):
        return [choice.text for choice in server.complete(["a", "b"], n=3, seed=seed, ignore_eos=True).choices]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2)}) == 12


@pytest.mark.parametrize(
    ("penalty", "text"),
    [
        ({}, "aaaa"),
        ({"presence_penalty": 2}, "abaa"),
        ({"frequency_penalty": 1}, "abab"),
    ],
)
def test_penalties_act_on_biased_logits(server, penalty, text):
    a, b = "OP", "one "  # their own logits are zero
    bias = {IDS[a.encode()]: 30, IDS[b.encode()]: 29.5}
    reply = server.complete(temperature=0, max_tokens=4, logit_bias=bias, **penalty)
    assert reply.choices[0].text.replace(a, "a").replace(b, "b") == text


def test_a_repetition_penalty_below_one_rewards_repeats(server):
    plain, rewarded = (
        server.complete(temperature=0, logprobs=0, repetition_penalty=penalty).choices[0].logprobs.tokens
        for penalty in (1, 1e-4)
    )
    assert len(set(rewarded) - set("Hello")) < 2 < 4 < len(set(plain) - set("Hello"))  # the prompt's tokens count too


@pytest.mark.parametrize("script", ["emoji by bytes", "emoji by halves"])
def test_a_character_over_several_tokens_arrives_whole(server, script):
    assert [text for text in streamed_texts(server, **say(script)) if text] == ["Hi ", "😀", " there"]
    cut_short = say(script) | {"max_tokens": 2}
    assert "".join(streamed_texts(server, **cut_short)) == server.complete(**cut_short).choices[0].text == "Hi \ufffd"


def test_none_of_a_stop_string_is_sent_but_half_of_one_is(server):
    assert streamed_texts(server, stop=["STOPPED"], **say("stop")) == ["one ", "two ", ""]
    assert "".join(streamed_texts(server, stop="STOPPED", max_tokens=3, **say("stop"))) == "one two STOP"
    choice = server.complete(stop="STOPPED", **say("stop")).choices[0]
    assert (choice.text, choice.finish_reason, choice.matched_stop) == ("one two ", "stop", "STOPPED")


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_each_end_token_stops_unless_it_is_ignored(server, end):
    stopped, ignored = (server.complete(logit_bias={end: 100}, ignore_eos=ignore) for ignore in (False, True))
    assert (stopped.choices[0].matched_stop, stopped.usage.completion_tokens) == (end, 1)
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 16)


def test_logprobs_of_tokens_that_cannot_be_drawn_are_numbers(server):
    body = {"prompt": "Hi", "logprobs": 5, "top_k": 1, "max_tokens": 4}
    tops = strict_json(server.http.post("/v1/completions", json=body).text)["choices"][0]["logprobs"]["top_logprobs"]
    assert [len(top) for top in tops] == [5] * 4
    assert all(-9999 <= logprob <= 0 for top in tops for logprob in top.values())


def test_a_completion_that_cannot_go_on_fails_alone_in_both_forms(server):
    stuck = {"regex": "a", "min_tokens": 5}  # after the one letter only an end may follow, and none is allowed
    with pytest.raises(openai.UnprocessableEntityError, match="no token"):
        server.complete(**stuck)
    with pytest.raises(openai.APIError, match="no token"):
        list(server.complete(stream=True, **stuck))
    assert server.complete(regex="a").choices[0].text == "a"
