"""Text, ids, logprob entries and streamed deltas agree on all three routes, whatever ends the completion."""

import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from tests.server.in_process import client_of
from tests.server.puppet import END_OF_TURN, EOS, IDS, SCRIPTS, say
from tests.server.served import events

PIECES = [*SCRIPTS["stop"], *SCRIPTS["emoji by bytes"][1:-1], *SCRIPTS["emoji by halves"], "Paris", "<|tool_call|>"]
STOPS = ["STOP", "o ST", "e", "ee f", "PEDAL", "😀", "😀 there!", "is", " "]
ENGINE_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


@pytest.fixture(scope="module")
def client(engine, tmp_path_factory):
    """A chat's prompt is its one message, so all routes can be given the same."""
    template = tmp_path_factory.mktemp("template") / "bare.jinja"
    template.write_text("{{ bos_token + messages[0].content }}")
    with client_of(engine, chat_template=str(template), reasoning_parser="none") as entered:
        yield entered


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def drawn_fields(rng):
    """Runs of `PIECES` in a drawn order, or the random model's own bytes."""
    runs = [PIECES[start:end] for start, end in pairwise([0, *sorted(rng.sample(range(1, 15), 3)), len(PIECES)])]
    script = [piece for run in rng.sample(runs, rng.randint(1, 4)) for piece in run]
    fields = say(script, rng.choice([EOS, END_OF_TURN])) if rng.random() < 0.8 else {}
    options = {
        "stop": rng.sample(STOPS, 2),
        "stop_token_ids": [IDS[rng.choice([b"OP", b"Paris", b"\x98"])]],
        "no_stop_trim": True,
        "skip_special_tokens": False,
        "ignore_eos": True,
    }
    fields |= {key: value for key, value in options.items() if rng.random() < 0.4}
    if rng.random() < 0.15:
        fields["regex"] = "(one |é|😀){2}"
    return fields | {"max_tokens": rng.choice([rng.randrange(8), 16]), "seed": rng.randrange(100)}


def expected_text(tokenizer, ids, finish, fields):
    """By the tokenizer's own decoder."""
    matched, keeps = finish.get("matched"), fields.get("no_stop_trim", False)
    shown = ids[:-1] if isinstance(matched, int) and not keeps else ids
    text = tokenizer.decode(shown, skip_special_tokens=fields.get("skip_special_tokens", True))
    return text[: text.index(matched) + len(matched) * keeps] if isinstance(matched, str) else text


def check_generate(client, fields):
    params = {ENGINE_NAMES.get(key, key): value for key, value in fields.items()}
    body = {"text": "Hello", "sampling_params": params, "return_logprob": True, "top_logprobs_num": 2}
    whole = client.post("/generate", json=body).raise_for_status().json()
    so_far = events(client.post("/generate", json=body | {"stream": True}))
    deltas = events(client.post("/generate", json=body | {"stream": True, "incremental_streaming_output": True}))
    assert so_far[-1] == whole | {"index": 0}
    for count, event in enumerate(so_far, 1):
        assert event["text"] == "".join(delta["text"] for delta in deltas[:count])
        assert event["output_ids"] == [token for delta in deltas[:count] for token in delta["output_ids"]]
        for key in ("output_token_logprobs", "output_top_logprobs"):
            assert event["meta_info"][key] == [entry for delta in deltas[:count] for entry in delta["meta_info"][key]]
        assert [token for _, token, _ in event["meta_info"]["output_token_logprobs"]] == event["output_ids"]
    return whole


def both_ways(client, path, body):
    whole = client.post(path, json=body).raise_for_status().json()
    *chunks, last = events(client.post(path, json=body | {"stream": True, "stream_options": {"include_usage": True}}))
    pieces = [chunk["choices"][0] for chunk in chunks]
    [choice] = whole["choices"]
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [choice["finish_reason"]]
    assert (pieces[-1]["matched_stop"], last["usage"]) == (choice["matched_stop"], whole["usage"])
    return choice, pieces, whole["usage"]["completion_tokens"]


def check_completion(client, fields):
    choice, pieces, tokens = both_ways(client, "/v1/completions", fields | {"prompt": "Hello", "logprobs": 2})
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    for key, values in choice["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][key]] == values
    return choice, tokens


def check_chat(client, fields):
    body = fields | {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 2}
    choice, pieces, tokens = both_ways(client, "/v1/chat/completions", body)
    text, entries = "", []
    for piece in pieces:
        text += piece["delta"].get("content", "")
        entries += piece["logprobs"]["content"] if piece["logprobs"] else []
        assert text.startswith(joined(entries)), "An entry must not give away text that is held back."
    assert (text, entries) == (choice["message"]["content"], choice["logprobs"]["content"])
    assert joined(entries) == text
    return choice, tokens


def joined(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 20))])
def test_every_view_of_a_completion_tells_the_same_story(client, tokenizer, seed):
    rng, endings = random.Random(seed), set()
    for _ in range(25):
        fields = drawn_fields(rng)
        print(fields)
        result = check_generate(client, fields)
        ids, finish = result["output_ids"], result["meta_info"]["finish_reason"]
        logprobs = [logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]]
        text = expected_text(tokenizer, ids, finish, fields)
        (completion, completed), (chat, chatted) = check_completion(client, fields), check_chat(client, fields)
        entries, listed = chat["logprobs"]["content"], completion["logprobs"]

        assert result["text"] == completion["text"] == chat["message"]["content"] == text
        assert result["meta_info"]["completion_tokens"] == completed == chatted == len(ids)
        assert listed["token_logprobs"] == [entry["logprob"] for entry in entries] == logprobs
        assert listed["tokens"] == [entry["token"] for entry in entries]
        for choice in (completion, chat):
            assert (choice["finish_reason"], choice["matched_stop"]) == (finish["type"], finish.get("matched"))
        assert listed["text_offset"] == sorted(listed["text_offset"])
        for entry, offset in zip(entries, listed["text_offset"], strict=True):
            assert offset <= len(text)
            assert not bytes(entry["bytes"]).isascii() or text.startswith(bytes(entry["bytes"]).decode(), offset)
        endings.add(type(finish.get("matched")))
    assert endings == {str, int, type(None)}
