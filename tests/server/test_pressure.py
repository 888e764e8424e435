"""Clients that leave, dawdle or crowd, and a cache that is too small for them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from tests.server.served import ENDLESS, PATIENCE_SECONDS, Served, until

pytestmark = pytest.mark.slow

NEW_TOKENS = "sglang:generation_tokens_total"
STEPS = "seamline:steps_total"
ABORTED = "sglang:num_aborted_requests_total"


@pytest.fixture(scope="module")
def narrow(model):
    """One request runs, and two may wait."""
    with Served(model, "--max-running-requests", 1, "--max-queued-requests", 2) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient(model):
    with Served(model, "--client-timeout", 1) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_aborted_whether_it_waits_or_runs(narrow, stream):
    before = narrow.metrics()
    with narrow.send(ENDLESS | {"stream": stream}):
        narrow.await_load(1)
        with narrow.send(ENDLESS | {"stream": stream}):
            narrow.await_load(1, waiting=1)
        narrow.await_load(1)
    narrow.await_load(0)
    after = narrow.metrics()
    assert (after[ABORTED] - before[ABORTED], after["sglang:num_used_tokens"]) == (2, 0)
    assert after[STEPS] - before[STEPS] < ENDLESS["max_tokens"]


def test_a_full_queue_answers_429_until_it_has_room(narrow):
    with narrow.send(ENDLESS | {"n": 3}):
        narrow.await_load(1, waiting=2)
        with pytest.raises(openai.RateLimitError, match="--max-queued-requests is 2") as refused:
            narrow.complete()
        assert refused.value.response.headers["Retry-After"] == "1"
        assert narrow.http.get("/health").status_code == 200
    narrow.await_load(0)
    assert narrow.complete().choices


def test_a_client_that_stops_reading_is_dropped_and_frees_its_cache(impatient):
    aborted = impatient.metrics()[ABORTED]
    with impatient.send(ENDLESS | {"stream": True, "logprobs": 20, "n": 2}, window=1024):
        until(lambda: impatient.metrics()[ABORTED] == aborted + 2)
        impatient.await_load(0)
        assert impatient.metrics()["sglang:num_used_tokens"] == 0


def test_a_client_that_reads_nothing_or_sends_half_holds_up_nobody(server):
    before, steps = (server.metrics()[name] for name in (NEW_TOKENS, STEPS))
    unread = {"prompt": "a", "stream": True, "logprobs": 128, "max_tokens": 400, "n": 8, "ignore_eos": True}
    with server.send(unread, window=1024), server.send({}, length=100):
        until(lambda: server.metrics()[STEPS] >= steps + 400)
        server.await_load(0)  # its completions have ended and given back their cache
        assert server.complete(max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        assert server.metrics()[NEW_TOKENS] - before == 3  # while its reply is still stuck
    until(lambda: server.metrics()[NEW_TOKENS] - before == 3 + 8 * 400)


def test_a_body_that_never_arrives_gets_a_408(impatient):
    with impatient.send({}, length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("sent", [b"", b"POST /generate HTTP/1.1\r\nHo"])
def test_a_connection_whose_headers_never_end_is_closed(impatient, sent):
    with socket.create_connection(("127.0.0.1", urlsplit(impatient.url).port), PATIENCE_SECONDS) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_limits_that_multiply_have_a_limit_too(server):
    with pytest.raises(openai.BadRequestError, match=r"could hold .* logprobs"):
        server.complete("a" * 500, n=128, max_tokens=0, echo=True, logprobs=128)
    body = {"text": ["a"] * 17, "sampling_params": [{"regex": f"a{index}"} for index in range(17)]}
    assert "different grammars" in server.http.post("/generate", json=body).text


def test_fields_that_other_clients_always_send_are_accepted(server):
    sampling = {"max_new_tokens": 1, "spaces_between_special_tokens": True, "stop_regex": []}
    assert server.generate(text="a", rid="mine", sampling_params=sampling)["output_ids"]
    assert server.chat(max_tokens=1, store=True, modalities=["text"], stream_reasoning=True, rid="mine").choices
    assert server.http.get("/flush_cache").status_code == 200


def test_an_error_quotes_the_clients_text_unchanged(server):
    with pytest.raises(openai.BadRequestError, match=r"\(input_ids"):
        server.complete(regex="(input_ids")


def test_a_cache_of_64_tokens_refuses_what_cannot_fit_and_finishes_the_rest(model, server):
    def text(on, number):
        return on.complete([number] * 10, max_tokens=30, seed=number, ignore_eos=True).choices[0].text

    with Served(model, "--max-total-tokens", 64, "--exact") as cramped, ThreadPoolExecutor(8) as clients:
        with pytest.raises(openai.BadRequestError, match="--max-total-tokens"):
            cramped.complete([5] * 100)
        assert list(clients.map(text, [cramped] * 8, range(8))) == [text(server, number) for number in range(8)]
