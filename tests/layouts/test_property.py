"""Any family, on any layout, in any batch, with any draft and adapter.

The answer is that of transformers and PEFT, and in exact mode it has the very bits of one rank with no draft.
"""

import functools
import random

import pytest

import seamline
from tests.advice.ledger import ledger
from tests.support.drafts import steered
from tests.support.draws import draw_batching, draw_layout, draw_waves
from tests.support.families import RUNNABLE
from tests.support.features import draw_features
from tests.support.oracle import GREEDY, TOLERANCE, error_of, random_texts, texts_without_near_ties

NEW_TOKENS = 7
TEXTS = random_texts()
LONGEST = len(TEXTS[0]) + NEW_TOKENS
DRAWS, EXACT_DRAWS = 5 * len(RUNNABLE), 3 * len(RUNNABLE)
MOST_NEAR_TIES = 0.25  # redraws for each draw; more would leave only the easy batches


def seeds_of(request, family, default):
    first, stop = map(int, (request.config.getoption("--draws") or f"0:{default}").split(":"))
    return [seed for seed in range(first, stop) if RUNNABLE[seed % len(RUNNABLE)] == family]


def draw_flags(rng):
    return draw_layout(rng) | draw_batching(rng, LONGEST) | {"transport": "local", "audit": rng.random() < 0.5}


@pytest.mark.parametrize("family", RUNNABLE)
def test_every_layout_gives_the_logprobs_of_transformers(family, tiny, request, capsys):
    folder, seeds, near_ties, worst = tiny(family), seeds_of(request, family, DRAWS), 0, 0.0
    for seed in seeds:
        rng = random.Random(seed)
        flags = draw_flags(rng)
        features = draw_features(rng, folder, flags)
        flags |= features.flags | features.adapter_flags
        with ledger() as bytes_sent, seamline.Engine(features.model, threads=1, **flags) as engine:
            while None in (errors := errors_of_a_draw(engine, folder, features, rng)):
                near_ties += 1
            while engine.stats().running:  # a draft model may still be catching up
                pass
            predicted, audited = bytes_sent(engine)
        assert predicted == audited or not flags["audit"], f"seed {seed}: {flags}"
        assert max(errors) <= TOLERANCE, f"seed {seed}: {flags}"
        worst = max(worst, *errors)
    assert near_ties <= 2 + MOST_NEAR_TIES * len(seeds)
    if request.config.getoption("--draws"):
        with capsys.disabled():
            print(f" {family}: {len(seeds)} draws, {near_ties} redrawn for near-ties, worst error {worst:.1e}")


def errors_of_a_draw(engine, folder, features, rng):
    errors = []
    for prompts in draw_waves(rng, texts_without_near_ties(features.adapter or folder)):
        adapters = features.draw_adapters(rng, prompts)
        results = engine.generate(
            input_ids=prompts,
            sampling_params=[GREEDY | {"max_new_tokens": rng.choice([2, 5])} for _ in prompts],
            return_logprob=True,
            logprob_start_len=[rng.choice([-1, -1, 0]) for _ in prompts],
            lora_path=adapters,
        )
        oracles = [features.adapter if adapter else folder for adapter in adapters]
        errors += map(error_of, oracles, prompts, results)
    return errors


PRECISIONS = (
    {"dtype": "float32"},
    {"dtype": "bfloat16"},
    {"dtype": "bfloat16", "quantization": "int8"},
    {"dtype": "float32", "quantization": "int4"},
    {"dtype": "bfloat16", "quantization": "fp8"},
    {"dtype": "float32", "gather_dtype": "fp8"},
    {"dtype": "bfloat16", "gather_dtype": "fp4"},
)
SAMPLINGS = (
    GREEDY,
    {"temperature": 1.0, "sampling_seed": 1, "ignore_eos": True},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2, "sampling_seed": 2, "ignore_eos": True},
)


def bits_of(engine, prompts, samplings, adapters):
    sampling = [SAMPLINGS[index] | {"max_new_tokens": NEW_TOKENS} for index in samplings]
    results = engine.generate(
        input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=3, lora_path=adapters
    )
    return [(each["meta_info"]["output_token_logprobs"], each["meta_info"]["output_top_logprobs"]) for each in results]


def differing_seeds(folder, seeds, exact):
    """The seeds that gave other bits than each request alone, on one rank and one thread, with no draft."""

    @functools.cache
    def one_rank(precision, *lora_paths):
        flags = {"threads": 1, "disable_radix_cache": True, "max_total_tokens": 64, "lora_paths": lora_paths}
        return seamline.Engine(folder, exact=exact, **flags, **PRECISIONS[precision])

    for seed in seeds:
        rng = random.Random(seed)
        precision, flags = rng.randrange(len(PRECISIONS)), draw_flags(rng) | {"threads": rng.choice([1, 1, 2, 3])}
        features = draw_features(rng, folder, flags)
        flags |= features.flags | features.adapter_flags
        plain = one_rank(precision, *flags.get("lora_paths", ()))
        with seamline.Engine(features.model, exact=exact, **flags, **PRECISIONS[precision]) as engine:
            same = True
            for prompts in draw_waves(rng, TEXTS):
                samplings, adapters = (
                    [rng.randrange(len(SAMPLINGS)) for _ in prompts],
                    features.draw_adapters(rng, prompts),
                )
                alone = [bits_of(plain, [p], [s], [a])[0] for p, s, a in zip(prompts, samplings, adapters, strict=True)]
                texts = [
                    prompt + [token for _, token, _ in bits[0]] for prompt, bits in zip(prompts, alone, strict=True)
                ]
                with steered(texts, random.Random(seed)):
                    found = bits_of(engine, prompts, samplings, adapters)
                same &= found == alone

            generated = found[0][0]
            scored = engine.generate(
                input_ids=prompts[0] + [token for _, token, _ in generated],
                sampling_params={"max_new_tokens": 0},
                return_logprob=True,
                logprob_start_len=0,
                lora_path=adapters[0],
            )
            same &= scored["meta_info"]["input_token_logprobs"][-NEW_TOKENS:] == generated
        if not same:
            yield seed, flags | PRECISIONS[precision]


@pytest.mark.parametrize("family", RUNNABLE)
def test_exact_mode_gives_the_same_bits_on_every_layout_and_in_every_batch(family, tiny, request):
    assert not list(differing_seeds(tiny(family), seeds_of(request, family, EXACT_DRAWS), exact=True))


def test_without_exact_mode_the_same_draws_give_other_bits(tiny):
    assert len(list(differing_seeds(tiny("deepseek_v3"), range(8), exact=False))) >= 4
