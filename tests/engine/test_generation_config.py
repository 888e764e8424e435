"""A generation config, and the sampling keys that it becomes, give the tokens of transformers' `generate`."""

import functools

import pytest
import torch
from transformers import GenerationConfig

import seamline
from seamline.server.generation_config import model_defaults
from tests.support import drafts
from tests.support.oracle import random_texts
from tests.support.tiny_checkpoints import load_reference
from tests.support.tiny_configs import VOCABULARY

PROMPTS = random_texts(count=2)
FLAGS = {"exact": True, "transport": "local", "threads": 1, "max_total_tokens": 1024}


@pytest.fixture(scope="module")
def by_transformers(tiny):
    model = load_reference("llama", tiny("llama"))

    def generate(**keys):
        config = GenerationConfig(**{"do_sample": False, "max_new_tokens": 12, "pad_token_id": 0} | keys)
        return [model.generate(torch.tensor([prompt]), config)[0, len(prompt) :].tolist() for prompt in PROMPTS]

    return generate


@pytest.fixture(scope="module")
def penalised(by_transformers):
    return functools.cache(lambda penalty: by_transformers(repetition_penalty=penalty))


def by_engine(engine, sampling):
    return [result["output_ids"] for result in engine.generate(None, sampling, PROMPTS)]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"kernels": "reference", "exact": False},
        {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2},
        {"tp_size": 2, "transport": "shm"},
        {"speculative_algorithm": "STANDALONE"},
    ],
    ids=["one rank", "reference", "four ranks", "processes", "drafts"],
)
def test_the_repetition_penalty_counts_the_prompt_as_in_transformers(flags, penalised, tiny):
    if "speculative_algorithm" in flags:
        flags = flags | {"speculative_draft_model_path": drafts.near_copy(tiny("llama"), 0.15)}
    with seamline.Engine(tiny("llama"), **FLAGS | flags) as engine:
        for penalty in (1.1, 0.8):
            sampling = {"temperature": 0, "max_new_tokens": 12, "repetition_penalty": penalty}
            assert by_engine(engine, sampling) == penalised(penalty) != penalised(1.0)
        assert bool(engine.stats().accepted_tokens) == ("speculative_algorithm" in flags)


def test_each_key_of_a_generation_config_means_what_it_means_to_transformers(by_transformers, tiny):
    plain = by_transformers()
    first, second, third = plain[0][:3]
    with seamline.Engine(tiny("llama"), **FLAGS) as engine:
        eos_ids = engine.deployment.config.eos_ids

        def ours(**keys):
            keys = {"do_sample": False, "max_new_tokens": 12} | keys
            return by_engine(engine, model_defaults(keys, VOCABULARY, 1024, eos_ids))

        assert ours(temperature=5.0, top_k=100) == plain
        assert ours(do_sample=True, temperature=5.0) != plain
        for keys in (
            {"repetition_penalty": 1.3},
            {"max_new_tokens": 3},
            {"suppress_tokens": [first, third]},
            {"bad_words_ids": [[second]]},
        ):
            assert ours(**keys) == by_transformers(**keys) != plain, keys
        assert ours(do_sample=True, top_k=1) == by_transformers(do_sample=True, top_k=1)
