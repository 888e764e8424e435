"""What transformers computes from a tiny checkpoint."""

import functools
import json
import random

import torch

import seamline
from tests.support.tiny_checkpoints import SELECTION_MARGIN, ClosestSelection, load_reference
from tests.support.tiny_configs import FIRST_ORDINARY, VOCABULARY

TOLERANCE = 1e-4
GREEDY = {"temperature": 0, "ignore_eos": True}


def random_texts(count=3, length=44, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(FIRST_ORDINARY, VOCABULARY) for _ in range(length)] for _ in range(count)]


@functools.cache
def _model(folder):
    if (folder / "adapter_config.json").exists():
        from tests.support.adapters import REFERENCES  # PEFT is slow to import

        return REFERENCES[folder]
    return load_reference(folder.name, folder)


@functools.lru_cache(maxsize=4096)
def reference_logprobs(folder, tokens):
    """[tokens, vocabulary], or None where rounding alone could have changed a routing choice."""
    with torch.no_grad(), ClosestSelection() as closest:
        logits = _model(folder)(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.double().log_softmax(-1) if closest.margin >= SELECTION_MARGIN else None


def sets_of_texts_without_near_ties(folder):
    """Prompts are cut from these, so a near-tie inside one would void every batch that reaches it."""
    candidates = (random_texts(seed=seed) for seed in range(20))
    return (texts for texts in candidates if all(reference_logprobs(folder, tuple(t)) is not None for t in texts))


def texts_without_near_ties(folder):
    return next(sets_of_texts_without_near_ties(folder))


def error_of(folder, prompt, result):
    """How far a greedy result's logprobs and choices are from transformers', or None after a near-tie."""
    tokens, info = prompt + result["output_ids"], result["meta_info"]
    expected = reference_logprobs(folder, tuple(tokens[:-1]))
    if expected is None:
        return None
    scored = [entry for entry in info["input_token_logprobs"] if entry[0] is not None] + info["output_token_logprobs"]
    assert [token for _, token, _ in scored] == tokens[-len(scored) :]
    errors = [
        abs(logprob - row[token]) for (logprob, token, _), row in zip(scored, expected[-len(scored) :], strict=True)
    ]
    shortfalls = [
        row.max() - row[token] for token, row in zip(result["output_ids"], expected[len(prompt) - 1 :], strict=True)
    ]
    return float(torch.stack(errors + shortfalls).max())


def assert_matches_expected(folder, one_at_a_time=False, **flags):
    """An engine with `flags` gives the tokens and logprobs of the folder's expected.json."""
    cases = [case for case in json.loads((folder / "expected.json").read_text())["cases"] if "image" not in case]
    sampling = GREEDY | {"max_new_tokens": len(cases[0]["tokens"])}
    with seamline.Engine(folder, **{"transport": "local", "max_total_tokens": 1024} | flags) as engine:
        for batch in [[case] for case in cases] if one_at_a_time else [cases]:
            prompts = [case["prompt_ids"] for case in batch]
            results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
            for case, result in zip(batch, results, strict=True):
                assert result["output_ids"] == case["tokens"]
                logprobs = torch.tensor([entry[0] for entry in result["meta_info"]["output_token_logprobs"]])
                torch.testing.assert_close(logprobs, torch.tensor(case["logprobs"]), rtol=0, atol=TOLERANCE)
