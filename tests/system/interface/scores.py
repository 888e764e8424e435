"""A text's logprobs from an engine and from transformers. Unlike the oracle, this reads the folder's own config."""

import torch
from transformers import AutoModelForCausalLM

import seamline
from tests.support.oracle import random_texts

TEXT = random_texts()[0]


def start(folder, **flags):
    return seamline.Engine(folder, **{"transport": "local", "threads": 1, "max_total_tokens": 1024} | flags)


def scores(folder, text=TEXT, **flags):
    """Of each token but the first."""
    with start(folder, **flags) as engine:
        result = engine.generate(None, {"max_new_tokens": 0}, text, return_logprob=True, logprob_start_len=0)
    return [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]


def transformers_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def transformers_scores(model, text=TEXT):
    return model(torch.tensor([text])).logits[0].log_softmax(-1)[range(len(text) - 1), text[1:]].tolist()
