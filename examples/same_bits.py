"""Count the distinct answers that a model gives over many layouts and under load, with and without exact mode.

python examples/same_bits.py [MODEL] [--layouts 52] [--samples 200] [--exact-only]
"""

import argparse
import hashlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import seamline

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Water boils at 100 degrees Celsius at sea level. On a mountain, where the air is thinner and presses less, it",
    "Once",
]
PREFILL_CP = {"attn_cp_size": 2, "enable_prefill_cp": True}
LAYOUTS = [
    {"tp_size": 1},
    {"tp_size": 2, "transport": "shm"},
    {"tp_size": 3, "ep_size": 3},
    {"tp_size": 8, "attn_dp_size": 2, **PREFILL_CP, "ep_size": 4, "moe_a2a_backend": "alltoall"},
    {"tp_size": 2, "pp_size": 3},
    {"tp_size": 7, "disable_fusion": True},
    {"tp_size": 4, "attn_dp_size": 4, "moe_dense_tp_size": 1, "ep_size": 2},
    {"tp_size": 4, **PREFILL_CP, "cp_strategy": "interleave", "moe_dp_size": 2},
    {"tp_size": 2, "enable_two_batch_overlap": True, "transport": "gloo"},
    {"tp_size": 5, "enable_layernorm_sp": True},
    {"tp_size": 6, "attn_dp_size": 3, "attn_cp_size": 2},
    {"tp_size": 4, "enable_attn_tp_input_scattered": True, "ep_size": 4},
    {"tp_size": 2, "attn_dp_size": 2, "dwdp_size": 2},
]
BATCHINGS = [
    {"threads": 2},
    {"chunked_prefill_size": 7, "threads": 1},
    {"max_total_tokens": 96},  # so small that requests are preempted
    {"max_running_requests": 3, "split_prefill_layers": 9},
]


def hash_of(model: str, flags: dict) -> str:
    """Of 32 greedy tokens for each prompt, with their logprobs and top 5."""
    with seamline.Engine(model, **{"transport": "local", "max_total_tokens": 1024} | flags) as engine:
        sampling = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
        results = engine.generate(PROMPTS, sampling, return_logprob=True, top_logprobs_num=5)
    answer = [[each["meta_info"][f"output_{kind}_logprobs"] for kind in ("token", "top")] for each in results]
    return hashlib.sha256(repr(answer).encode()).hexdigest()


def hashes_over_layouts(model: str, count: int, exact: bool) -> set[str]:
    """The lengths of the two lists share no factor, so the first 52 pairs all differ."""
    pairs = itertools.islice(zip(itertools.cycle(LAYOUTS), itertools.cycle(BATCHINGS)), count)
    return {hash_of(model, layout | batching | {"exact": exact}) for layout, batching in pairs}


def samples_under_load(model: str, count: int, exact: bool) -> list[dict]:
    """One prompt and seed, sent `count` times from 16 threads, among other requests of random lengths."""
    with seamline.Engine(model, exact=exact, tp_size=3, transport="local", chunked_prefill_size=96) as engine:

        def client(number: int) -> dict:
            rng = random.Random(number)
            other = rng.choice(PROMPTS) * rng.randint(1, 3)
            sampling = {"temperature": 1.0, "sampling_seed": 7, "max_new_tokens": 24, "ignore_eos": True}
            prompts, samplings = [other, PROMPTS[2]], [{"max_new_tokens": rng.randint(1, 12)}, sampling]
            return engine.generate(prompts, samplings, return_logprob=True)[1]

        with ThreadPoolExecutor(16) as clients:
            return list(clients.map(client, range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layouts", type=int, default=52)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--exact-only", action="store_true")
    args = parser.parse_args()
    for exact in (True,) if args.exact_only else (True, False):
        hashes = hashes_over_layouts(args.model, args.layouts, exact)
        samples = samples_under_load(args.model, args.samples, exact)
        completions = {tuple(each["output_ids"]) for each in samples}
        logprobs = {repr(each["meta_info"]["output_token_logprobs"]) for each in samples}
        print(
            f"exact={exact}: {len(hashes)} distinct over {args.layouts} layouts and batchings; "
            f"{len(completions)} distinct completions and {len(logprobs)} distinct logprobs in {args.samples} samples",
            flush=True,
        )


if __name__ == "__main__":
    main()
