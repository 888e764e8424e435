"""Snapshots on real ranks. In exact mode a hit must give the bits of an engine that has no prefix cache."""

import functools

import pytest

import seamline
from tests.support.families import RUNNABLE
from tests.support.oracle import GREEDY, TOLERANCE, error_of, random_texts

TEXT, OTHER = random_texts(2, 100)
OTHER_STATES = ("step3p5", "qwen3_5", "kimi_linear")  # a sliding window, and two delta rules
LAYOUTS = {
    "one rank": {},
    "dp and cp": {"tp_size": 4, "attn_dp_size": 2, "attn_cp_size": 2, "enable_prefill_cp": True},
    "pipeline and overlap": {"tp_size": 2, "pp_size": 2, "enable_two_batch_overlap": True, "chunked_prefill_size": 23},
    "split prefill": {"pp_size": 2, "split_prefill_layers": 1},
    "processes": {"tp_size": 2, "transport": "shm"},
}


def start(tiny, family="falcon_h1", **flags):
    return seamline.Engine(
        tiny(family), **{"exact": True, "transport": "local", "max_total_tokens": 1024, "threads": 1} | flags
    )


def generate(engine, prompts, new_tokens=20):
    sampling = GREEDY | {"max_new_tokens": new_tokens}
    return engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)


def bits(result):
    return result["meta_info"]["output_token_logprobs"]


@pytest.fixture(scope="module")
def fresh(tiny):
    with start(tiny, disable_radix_cache=True) as engine:
        yield functools.cache(lambda *prompt: bits(generate(engine, list(prompt))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hit_is_reported_and_changes_no_bit(layout, tiny, fresh):
    with start(tiny, **LAYOUTS[layout]) as engine:
        first = generate(engine, TEXT)
        prompts = [TEXT, TEXT + first["output_ids"] + OTHER[:5], TEXT[:50] + OTHER[:30], OTHER[:40]]
        results = generate(engine, prompts)
    assert [result["meta_info"]["cached_tokens"] for result in results] == [96, 112, 32, 0]
    assert [bits(result) for result in [first, *results]] == [fresh(*prompt) for prompt in [TEXT, *prompts]]


@pytest.mark.parametrize(
    "family", [name if name in OTHER_STATES else pytest.param(name, marks=pytest.mark.sweep) for name in RUNNABLE]
)
def test_a_snapshot_holds_all_that_a_request_carries(family, tiny):
    with start(tiny, family, max_running_requests=1, chunked_prefill_size=23) as engine:
        missed, _, hit = (generate(engine, prompt, 4) for prompt in (TEXT, OTHER, TEXT))
    assert (hit["meta_info"]["cached_tokens"], len(bits(hit))) == (96, 4)
    assert bits(hit) == bits(missed)


def test_a_hit_matches_transformers(tiny):
    with start(tiny, exact=False) as engine:
        generate(engine, TEXT)
        result = generate(engine, TEXT)
    assert result["meta_info"]["cached_tokens"] == 96
    assert error_of(tiny("falcon_h1"), TEXT, result) < TOLERANCE


@pytest.mark.parametrize("snapshots", [0, 1, 16])
def test_preemption_eviction_and_reused_slots_leave_no_stale_state(snapshots, tiny, fresh):
    prompts = [text[:length] for length in (30, 47, 14, 33) for text in (TEXT, OTHER)]
    with start(tiny, max_total_tokens=96, max_running_requests=3, max_state_snapshots=snapshots) as engine:
        assert [bits(result) for result in generate(engine, prompts)] == [fresh(*prompt) for prompt in prompts]
        assert engine.stats().preemptions


def test_a_prefill_that_is_cancelled_midway_and_sent_again_gives_a_fresh_engines_result(tiny, fresh):
    with start(tiny, chunked_prefill_size=17, max_running_requests=2) as engine:
        # The short request's tokens count the steps, and the long prompt needs seven of them.
        requests = engine.prepare(None, GREEDY | {"max_new_tokens": 3}, [OTHER[:1], TEXT])
        requests[0].listener = lambda request: engine._loop.abort(requests[1:])
        engine._loop.submit(requests)
        while engine.stats().running or not requests[1].finish:
            pass
        assert (requests[1].finish["type"], requests[1].completion_tokens) == ("abort", 0)
        assert bits(generate(engine, TEXT)) == fresh(*TEXT)
