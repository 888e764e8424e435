"""What a request carries beside its pages: recurrent state, and the rings of sliding windows."""

import json
import random

import pytest

import seamline
from seamline.checkpoint.config import Config
from seamline.engine.preparation.memory import memory_per_rank
from seamline.engine.settings import Settings
from seamline.models.registry import build_decoder
from tests.support.oracle import GREEDY, TOLERANCE, error_of, random_texts

pytestmark = pytest.mark.slow

STATEFUL = ["nemotron_h", "qwen3_5", "kimi_linear", "glm5_next", "bailing_linear", "mistral", "dots3"]
CP = {"tp_size": 4, "attn_cp_size": 2, "enable_prefill_cp": True, "transport": "local"}


@pytest.mark.parametrize("family", STATEFUL)
def test_state_survives_chunks_cp_preemption_and_the_reuse_of_slots(family, tiny):
    """Six requests pass through three slots, in a cache so small that they are preempted as they grow."""
    prompts, sampling = random_texts(count=6, length=13), GREEDY | {"max_new_tokens": 24}

    def run(**flags):
        with seamline.Engine(tiny(family), exact=True, **flags) as engine:
            results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
            return results, engine.stats().preemptions

    results, preemptions = run(max_running_requests=3, max_total_tokens=80, chunked_prefill_size=5, **CP)
    assert preemptions
    for result, fresh in zip(results, run(max_total_tokens=1024)[0], strict=True):
        assert result["meta_info"]["output_token_logprobs"] == fresh["meta_info"]["output_token_logprobs"]
    errors = [error_of(tiny(family), prompt, result) for prompt, result in zip(prompts, results, strict=True)]
    assert max(error for error in errors if error is not None) <= TOLERANCE


@pytest.mark.parametrize("window", [1, 16, 17, 70])
def test_a_ring_wraps_many_times_and_still_gives_the_answer_of_one_that_never_does(window, tiny):
    prompt = random.Random(window).choices(range(10, 250), k=300)

    def scores(**flags):
        overrides = f'{{"sliding_window": {window}}}'
        with seamline.Engine(tiny("mistral"), exact=True, json_model_override_args=overrides, **flags) as engine:
            result = engine.generate(None, {"max_new_tokens": 0}, prompt, return_logprob=True, logprob_start_len=0)
        return result["meta_info"]["input_token_logprobs"]

    assert scores(chunked_prefill_size=17, enable_two_batch_overlap=True, **CP) == scores(chunked_prefill_size=-1)


def test_a_sliding_layer_holds_its_window_and_one_step_however_long_the_context(tiny):
    config = Config.read(tiny("mistral"), '{"sliding_window": 64, "max_position_embeddings": 1000000}')
    [memory] = memory_per_rank(Settings("", chunked_prefill_size=16), config, build_decoder(config))
    layers, token_bytes = 3, 2 * 2 * 16 * 4
    assert (memory.cache_bytes_per_token, memory.state_bytes_per_request) == (0, layers * (64 + 16) * token_bytes)


def test_a_ring_is_never_longer_than_the_context(tiny):
    config = Config.read(tiny("mistral"), '{"sliding_window": 512}')
    [memory] = memory_per_rank(Settings("", context_length=32), config, build_decoder(config))
    assert memory.state_bytes_per_request == 3 * 32 * 2 * 2 * 16 * 4


@pytest.mark.parametrize(
    ("family", "longer"),
    [("glm_moe_dsa", {"index_topk": 100}), ("glm5_next", {"index_topk": 96}), ("laguna", {"sliding_window": 67})],
)
def test_lists_and_windows_that_span_several_tiles_of_keys_match_the_reference_kernels(family, longer, tiny):
    prompt = random.Random(0).choices(range(10, 250), k=200)

    def scores(**flags):
        with seamline.Engine(tiny(family), json_model_override_args=json.dumps(longer), **flags) as engine:
            result = engine.generate(None, {"max_new_tokens": 0}, prompt, return_logprob=True, logprob_start_len=0)
        return [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]

    exact = scores(exact=True)
    assert exact == scores(exact=True, chunked_prefill_size=37, pp_size=2, enable_two_batch_overlap=True, **CP)
    assert exact == pytest.approx(scores(kernels="reference"), abs=TOLERANCE)
