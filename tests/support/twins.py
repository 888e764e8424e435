"""Runs a quantised tiny checkpoint, to compare it with its dequantised twin."""

import seamline
from tests.support.oracle import GREEDY, error_of, random_texts, texts_without_near_ties


def answers(folder, prompts, new_tokens=2, **flags):
    with seamline.Engine(folder, transport="local", threads=1, max_total_tokens=1024, **flags) as engine:
        sampling = GREEDY | {"max_new_tokens": new_tokens}
        return engine.generate(None, sampling, prompts, return_logprob=True, logprob_start_len=0)


def bits(folder, **flags):
    results = answers(folder, random_texts(2, 20), exact=True, **flags)
    return [result["meta_info"][f"{side}_token_logprobs"] for result in results for side in ("input", "output")]


def worst_error(coded, twin, **flags):
    prompts = texts_without_near_ties(twin)
    errors = [error_of(twin, *pair) for pair in zip(prompts, answers(coded, prompts, **flags), strict=True)]
    return max(error for error in errors if error is not None)
