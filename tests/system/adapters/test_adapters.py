"""Adapters against PEFT, mixed in one batch, on any layout."""

import random

import pytest

import seamline
from tests.support.adapters import edited, loaded_by_peft, random_adapter, saved_by_peft, written_by_module
from tests.support.draws import draw_batching, draw_layout
from tests.support.families import RUNNABLE
from tests.support.oracle import GREEDY, TOLERANCE, error_of, random_texts, texts_without_near_ties
from tests.support.quantized_checkpoints import SCHEMES, quantized

# Biases, MLA, identity experts, a fused module, value experts, and two recurrences with their own spellings.
SOME = ("llama_biased", "deepseek_v3", "longcat_flash", "bailing_v2", "k2_horizon", "falcon_h1", "qwen3_5_moe")
CP = {"attn_cp_size": 2, "enable_prefill_cp": True}
DISPATCH = {"ep_size": 2, "moe_a2a_backend": "alltoall"}


def open_engine(base, adapters, **flags):
    paths = [f"{adapter.name}={adapter}" for adapter in adapters]
    defaults = {"transport": "local", "threads": 1, "max_total_tokens": 1024, "audit": True}
    return seamline.Engine(base, lora_paths=paths, **defaults | flags)


def generate(engine, folders, prompts, **options):
    names = [folder.name if (folder / "adapter_config.json").exists() else None for folder in folders]
    sampling = GREEDY | {"max_new_tokens": 3}
    return engine.generate(None, sampling, prompts, lora_path=names, return_logprob=True, **options)


def worst_error(engine, folders, lengths=(21, 6, 13)):
    """Of one batch, with a request for each of `folders`: an adapter, or the base."""
    prompts = [texts_without_near_ties(folder)[0][:length] for folder, length in zip(folders, lengths, strict=False)]
    results = generate(engine, folders, prompts, logprob_start_len=0)
    return max(map(error_of, folders, prompts, results))


def check_draws(base, seeds):
    adapters = [random_adapter(base, seed) for seed in (0, 1)]
    for seed in seeds:
        rng = random.Random(f"{base.name} {seed}")
        flags = draw_layout(rng, most_ranks=6) | draw_batching(rng, 24)
        with open_engine(base, adapters, **flags) as engine:
            assert worst_error(engine, rng.sample([base, *adapters], 3)) <= TOLERANCE, flags


@pytest.mark.parametrize("family", SOME)
def test_two_adapters_and_the_base_share_a_batch_on_any_layout(family, tiny):
    check_draws(tiny(family), range(1))


@pytest.mark.sweep
@pytest.mark.parametrize("family", RUNNABLE)
def test_so_they_do_in_every_family(family, tiny):
    check_draws(tiny(family), range(1, 7))


def test_an_adapter_changes_the_answer_by_far_more_than_the_tolerance(tiny):
    base, prompt = tiny("llama_biased"), random_texts()[0][:9]
    with open_engine(base, [adapter := random_adapter(base)]) as engine:
        assert error_of(base, prompt, *generate(engine, [adapter], [prompt])) > 1000 * TOLERANCE


@pytest.mark.parametrize("flags", [{}, DISPATCH, {"dwdp_size": 2}, {"enable_two_batch_overlap": True}], ids=str)
def test_adapters_follow_their_rows_with_another_in_each_dp_group_and_then_one_group_idle(flags, tiny):
    base = tiny("deepseek_v3")
    adapters = [random_adapter(base, seed) for seed in (0, 1)]
    with open_engine(base, adapters, tp_size=4, attn_dp_size=2, **flags) as engine:
        for batch in (adapters, adapters[::-1], adapters[1:]):
            assert worst_error(engine, batch) <= TOLERANCE


def test_a_recurrence_meets_the_adapters_in_token_order(tiny):
    base = tiny("falcon_h1")
    adapters = [random_adapter(base, seed) for seed in (0, 1)]
    with open_engine(base, adapters, tp_size=2, **CP) as engine:
        assert worst_error(engine, [*adapters, base]) <= TOLERANCE


def test_the_reference_kernels_apply_adapters_too(tiny):
    base = tiny("deepseek_v3")
    adapters = [random_adapter(base, seed) for seed in (0, 1)]
    with open_engine(base, adapters, kernels="reference", tp_size=2, **DISPATCH) as engine:
        assert worst_error(engine, [*adapters, base]) <= TOLERANCE


@pytest.mark.parametrize("scheme", ["channel", "gptq act-order"])
def test_a_quantised_checkpoints_scales_leave_the_terms_alone(scheme, tiny, tmp_path):
    coded, twin = quantized(tiny("deepseek_v3"), tmp_path, SCHEMES[scheme])
    with open_engine(coded, [adapter := random_adapter(twin)], tp_size=3) as engine:
        assert worst_error(engine, [adapter]) <= TOLERANCE


@pytest.mark.parametrize(
    "precision", [{"dtype": "float32"}, {"dtype": "bfloat16", "quantization": "int8"}, {"quantization": "fp8"}], ids=str
)
def test_exact_mode_gives_each_request_the_bits_that_it_has_alone_on_one_rank(precision, tiny):
    base = tiny("deepseek_v3")
    adapters, prompts = [random_adapter(base, seed) for seed in (0, 1)], [text[:19] for text in random_texts()]

    def bits(results):
        return [result["meta_info"]["output_token_logprobs"] for result in results]

    alone = []
    for folder, prompt in zip([base, *adapters], prompts, strict=True):
        with open_engine(base, [folder] * (folder != base), exact=True, **precision) as engine:
            alone += bits(generate(engine, [folder], [prompt]))
    for flags in ({"tp_size": 3, "threads": 2}, {"tp_size": 4, "chunked_prefill_size": 23, **CP, **DISPATCH}):
        with open_engine(base, adapters, exact=True, **precision, **flags) as engine:
            assert bits(generate(engine, [base, *adapters], prompts)) == alone


@pytest.mark.parametrize("family", ["llama_biased", "falcon_h1"])
def test_the_prefix_cache_serves_an_adapter_only_its_own_prefixes(family, tiny):
    base, prompt = tiny(family), random_texts()[0][:40]
    adapters = [random_adapter(base, seed) for seed in (0, 1)]
    with open_engine(base, adapters) as engine:
        for again in (False, True):
            for folder in (base, *adapters):
                [result] = generate(engine, [folder], [prompt])
                assert (result["meta_info"]["cached_tokens"] > 0) == again
                assert error_of(folder, prompt, result) <= TOLERANCE


def test_ranks_scales_and_targets_may_differ_by_module_and_by_adapter(tiny):
    base = tiny("qwen3")
    patterns = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*": 40}, "alpha_pattern": {"mlp.up_proj": 1.5}}
    adapters = [
        saved_by_peft(base, 1, use_rslora=True, lora_alpha=3, **patterns),
        saved_by_peft(base, 2, target_modules=["v_proj", "gate_proj"], layers_to_transform=[1]),
    ]
    with open_engine(base, adapters, tp_size=2) as engine:
        assert worst_error(engine, adapters) <= TOLERANCE


def test_an_untied_head_meets_the_adapters_of_the_rows_that_need_logits(tiny):
    base = tiny("mixtral")
    adapter = saved_by_peft(base, target_modules=["lm_head"], target_parameters=None)
    with open_engine(base, [adapter], tp_size=4, attn_dp_size=2) as engine:
        assert worst_error(engine, [base, adapter, adapter]) <= TOLERANCE


def test_experts_may_be_adapted_as_stacks_or_one_by_one(tiny):
    """With all-linear, PEFT adapts the stacks and the routers as parameters, and doubles the rank of a fused stack."""
    base = tiny("mixtral")
    adapters = [
        loaded_by_peft(base, saved_by_peft(base, target_modules="all-linear", target_parameters=None)),
        loaded_by_peft(base, written_by_module(base, only=".experts.")),
        written_by_module(base, only=".experts.1.w3"),
    ]
    with open_engine(base, adapters, tp_size=4, **DISPATCH) as engine:
        assert worst_error(engine, adapters) <= TOLERANCE


def test_an_older_peft_has_the_factors_of_stacks_the_other_way_round(tiny):
    base = tiny("mixtral")
    adapter = saved_by_peft(base, r=2, target_modules=[])

    def swapped(tensors):
        older = {}
        for name in (name for name in tensors if "lora_A" in name):
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            older[name] = b.unflatten(1, (2, -1)).permute(2, 1, 0).flatten(0, 1).contiguous()
            older[other] = a.unflatten(0, (-1, 2)).permute(2, 1, 0).flatten(1).contiguous()
        return older

    older, prompt = edited(adapter, swapped, peft_version="0.18.0"), texts_without_near_ties(adapter)[0][:9]
    with open_engine(base, [older]) as engine:
        assert error_of(adapter, prompt, *generate(engine, [older], [prompt])) <= TOLERANCE
