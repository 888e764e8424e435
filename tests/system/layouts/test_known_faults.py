"""Faults that users of other engines report, each on the smallest layout that shows it."""

import itertools
import math
from collections import Counter

import pytest
import torch

import seamline
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.moe import COMBINE
from seamline.checkpoint.config import Config
from seamline.executor.workspace import Workspace
from seamline.models.registry import build_decoder
from seamline.planning.declarations import Collective
from seamline.planning.layout import BatchKind
from tests.models.test_spellings import copy_of
from tests.support.oracle import GREEDY, TOLERANCE, assert_matches_expected, error_of, random_texts
from tests.system.interface.inside import inside_of, watching
from tests.system.interface.scores import TEXT, scores, start, transformers_model, transformers_scores

pytestmark = pytest.mark.slow

CP = {"enable_prefill_cp": True}
FAULTS = {
    "a sum is paid twice": ("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
    "an output bias enters every addend": ("llama_biased", {"tp_size": 2}),
    "a bias is missing from a replica": ("llama_biased", {"tp_size": 4, "attn_cp_size": 2}),
    "a whole shared expert enters every addend": (
        "deepseek_v3",
        {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "shared_experts_tp_size": 1},
    ),
    "a mixer's sum is never paid": ("falcon_h1", {"tp_size": 2}),
    "a sharded shared expert's sum is never paid": ("qwen2_moe", {"tp_size": 4, "attn_dp_size": 2}),
    "the sum before a hyper-connection is never paid": ("hunyuan_v4", {"tp_size": 4, "attn_dp_size": 2}),
    "a sum runs over both dp groups": ("llama", {"tp_size": 4, "attn_dp_size": 2}),
    "a sum runs over the cp ranks": ("llama", {"tp_size": 2, "attn_cp_size": 2, **CP}),
    "fewer kv heads than ranks": ("qwen3", {"tp_size": 4}),
    "a copied key head counts twice in a norm": ("minimax_m2", {"tp_size": 4}),
    "a norm's group spans ranks": ("falcon_h1", {"tp_size": 4}),
    "eight experts on three ranks": ("granite_moe", {"tp_size": 3, "ep_size": 3}),
    "more ranks than experts": ("granite_moe", {"tp_size": 12, "ep_size": 12, "moe_a2a_backend": "alltoall"}),
    "cp breaks a recurrence": ("falcon_h1", {"tp_size": 2, "attn_cp_size": 2, "chunked_prefill_size": 13, **CP}),
    "a pipeline has more parts than layers": ("llama", {"pp_size": 5}),
}
MOE_PATHS = ({}, {"ep_size": 4}, {"ep_size": 2, "moe_a2a_backend": "alltoall"}, {"dwdp_size": 2}, {"moe_dp_size": 2})


def worst_error(folder, waves, **flags):
    with seamline.Engine(folder, transport="local", audit=True, max_total_tokens=1024, **flags) as engine:
        errors, cached = [], 0
        for prompts in waves:
            results = engine.generate(None, GREEDY | {"max_new_tokens": 3}, prompts, return_logprob=True)
            errors += [error_of(folder, prompt, result) for prompt, result in zip(prompts, results, strict=True)]
            cached += sum(result["meta_info"]["cached_tokens"] for result in results)
    return max(errors), cached


@pytest.mark.parametrize("fault", FAULTS)
def test_the_layout_does_not_have_the_fault(fault, tiny):
    family, flags = FAULTS[fault]
    assert_matches_expected(tiny(family), audit=True, **flags)


def test_routed_and_shared_experts_are_reduced_by_one_collective(tiny):
    with seamline.Engine(tiny("deepseek_v3"), tp_size=2, attn_dp_size=2, ep_size=2, transport="local") as engine:
        head = engine.deployment.plan.stages[BatchKind.WHOLE][-1]
    collectives = [exchange.collective for step in head.plain_instructions() for exchange in head.exchanges(step)]
    assert collectives == [Collective.REDUCE_SCATTER, Collective.ALL_GATHER, Collective.ALL_TO_ALL]


def test_each_owed_value_is_reduced_once_as_the_ranks_run(tiny):
    inside = inside_of(tiny("deepseek_v3"), "--tp-size 2 --attn-dp-size 2 --ep-size 2")
    for rank in range(2):
        sums = Counter(each.stage for each in inside.sent[rank] if "reduce" in each.collective)
        # Attention is whole on each rank, so only the embedding and the FFNs leave anything owed.
        assert sums == dict.fromkeys([*(f"layers.{layer}.self_attn" for layer in range(3)), "head"], 1)


def test_batches_of_fewer_rows_than_ranks_keep_their_places_at_home(tiny):
    waves = [[text[:rows]] for text, rows in zip(random_texts(), (1, 2, 3), strict=True)]
    assert worst_error(tiny("llama"), waves, tp_size=4, enable_layernorm_sp=True)[0] <= TOLERANCE


@pytest.mark.parametrize("family", ["llama", "longcat_flash", "falcon_h1"])
@pytest.mark.parametrize("parts", [2, 3])
def test_a_pipeline_cut_after_any_layer_loses_nothing(family, parts, tiny):
    assert_matches_expected(tiny(family), tp_size=2, pp_size=parts, audit=True)


@pytest.mark.parametrize("family", ["llama", "hunyuan_v4", "glm5_next"])
def test_two_parts_lose_nothing_at_any_cut(family, tiny):
    layers = build_decoder(Config.read(tiny(family))).layers
    for cut in range(layers + 1):
        assert_matches_expected(tiny(family), tp_size=2, pp_size=2, pp_layers=[cut, layers - cut], threads=1)


def test_a_stage_beyond_a_cut_can_read_the_token_ids(tiny, monkeypatch):
    """No family has such a stage, so this one adds the embedding again after the last layer."""
    folder, plain = tiny("llama"), Decoder.__init__
    model = transformers_model(folder)
    embedded = model.get_input_embeddings()(torch.tensor([TEXT]))
    model.model.norm.register_forward_pre_hook(lambda _, given: given[0] + embedded)

    def with_a_late_embedding(decoder, *given, **named):
        plain(decoder, *given, **named)
        decoder.stages.insert(-1, (decoder.layers - 1, Stage(None, decoder.embedding)))

    monkeypatch.setattr(Decoder, "__init__", with_a_late_embedding)
    found = scores(folder, tp_size=2, pp_size=2, audit=True)
    assert found == pytest.approx(transformers_scores(model), abs=TOLERANCE)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("path", MOE_PATHS, ids=str)
def test_the_routed_scale_is_applied_once_on_each_moe_path(path, overlap, tiny):
    assert_matches_expected(tiny("deepseek_v3"), tp_size=4, enable_two_batch_overlap=overlap, **path)


@pytest.mark.parametrize("path", MOE_PATHS, ids=str)
def test_idle_ranks_join_every_exchange(path, tiny):
    assert_matches_expected(tiny("qwen3_moe"), one_at_a_time=True, tp_size=4, attn_dp_size=4, audit=True, **path)


@pytest.mark.parametrize("backend", ["none", "alltoall"])
def test_a_rank_that_the_router_sends_no_row_joins_every_exchange(backend, tiny, tmp_path):
    def shun_the_last_three_experts(tensors):
        steering = [name for name in tensors if name.endswith("e_score_correction_bias")]
        return tensors | {name: tensors[name] - 100 * (torch.arange(12) >= 9) for name in steering}

    folder = copy_of(tiny("deepseek_v3"), tmp_path / "deepseek_v3", tensors=shun_the_last_three_experts)
    with watching() as inside:
        flags = {"tp_size": 4, "attn_dp_size": 4, "ep_size": 4, "moe_a2a_backend": backend, "threads": 1}
        assert worst_error(folder, [[TEXT[:13]]], **flags)[0] <= TOLERANCE
    assert len({tuple((each.stage, each.collective) for each in inside.sent[rank]) for rank in range(4)}) == 1
    if backend == "alltoall":
        returned = [sum(each.rows for each in inside.sent[rank] if each.label.endswith(COMBINE)) for rank in range(4)]
        assert list(map(bool, returned)) == [True, True, True, False]


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "falcon_h1", "glm5_next", "kimi_k3", "minimax_m3"])
def test_dead_rows_full_of_nan_touch_nothing(family, tiny, monkeypatch):
    take = Workspace.take

    def poisoned(self, capacity, width, dtype):
        buffer = take(self, capacity, width, dtype)
        return buffer.fill_(math.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max)

    monkeypatch.setattr(Workspace, "take", poisoned)
    flags = {"tp_size": 4, "attn_cp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall", **CP}
    assert_matches_expected(tiny(family), disable_replay=True, chunked_prefill_size=64, **flags)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
@pytest.mark.parametrize("strategy", ["zigzag", "interleave"])
def test_cp_serves_short_and_cached_prompts(family, strategy, tiny):
    text = random_texts()[0]
    waves = [*([text[:length]] for length in range(1, 10)), [text[:17]], [text[: 16 + 7]]]
    error, cached = worst_error(tiny(family), waves, tp_size=4, attn_cp_size=4, cp_strategy=strategy, **CP)
    assert error <= TOLERANCE
    assert cached == 16


@pytest.mark.parametrize("strategy", ["zigzag", "interleave"])
def test_a_recurrence_sees_thirteen_dealt_rows_in_token_order(strategy, tiny):
    flags = {"tp_size": 2, "attn_cp_size": 2, "cp_strategy": strategy, **CP}
    assert worst_error(tiny("falcon_h1"), [[TEXT[:13]]], **flags)[0] <= TOLERANCE


def test_a_vocabulary_and_a_prompt_of_257_tokens_lie_on_three_ranks(tiny, tmp_path):
    name, more = "model.embed_tokens.weight", torch.randn(6, 144, generator=torch.Generator().manual_seed(0)) / 6
    folder = copy_of(
        tiny("llama"),
        tmp_path,
        lambda config: config | {"vocab_size": 257},
        lambda tensors: tensors | {name: torch.cat([tensors[name], more])},
    )
    text = list(range(257))
    expected = transformers_scores(transformers_model(folder), text)
    assert scores(folder, text, tp_size=3, enable_layernorm_sp=True) == pytest.approx(expected, abs=TOLERANCE)


def test_exact_mode_has_one_answer_on_one_to_four_ranks_alone_and_batched_in_prefill_and_decode(tiny):
    prompts, sampling, answers = [text[:7] for text in random_texts()], GREEDY | {"max_new_tokens": 5}, set()
    for ranks, plain in itertools.product(range(1, 5), (False, True)):
        with start(tiny("granite_moe"), exact=True, tp_size=ranks, disable_fusion=plain) as engine:
            alone = engine.generate(None, sampling, prompts[0], return_logprob=True)
            batched, *_ = engine.generate(None, sampling, prompts, return_logprob=True)
            text = prompts[0] + alone["output_ids"]
            prefilled = engine.generate(None, {"max_new_tokens": 0}, text, return_logprob=True, logprob_start_len=0)
        answers |= {tuple(each["meta_info"]["output_token_logprobs"]) for each in (alone, batched)}
        answers.add(tuple(prefilled["meta_info"]["input_token_logprobs"][-5:]))
    assert len(answers) == 1
