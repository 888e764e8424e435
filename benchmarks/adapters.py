"""What a LoRA adapter on all linear layers costs, as a share of the speed of an engine that has none.

python -m benchmarks.adapters [MODEL] [--rank 16] [--rounds 9] [--threads N] [--exact]
"""

import argparse
import statistics
import sys
import tempfile
import time

import peft
import transformers

import seamline

TARGET = 0.85  # of one request's decode speed


def speeds(engine: seamline.Engine, adapters: list[str | None], prompt: int, new: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode, with a request for each of `adapters`."""
    prompts = [list(range(100 + index, 100 + index + prompt)) for index in range(len(adapters))]
    sampling, start = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}, time.perf_counter()
    stamps = [time.perf_counter() for _ in engine.generate(None, sampling, prompts, stream=True, lora_path=adapters)]
    begun = stamps[len(prompts) - 1]
    return len(prompts) * prompt / (begun - start), len(prompts) * (new - 1) / (stamps[-1] - begun)


WORKLOADS = {  # the requests' adapters, their prompt and new tokens, and which of the speeds counts
    "Decode": (["a"], 128, 64, 1),
    "Decode, adapters loaded but unused": ([None], 128, 64, 1),
    "512-token prefill": (["a"], 512, 2, 0),
    "16 at once, one adapter": (["a"] * 16, 32, 32, 1),
    "16 at once, four adapters": (list("abcd") * 4, 32, 32, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--exact", action="store_true")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    flags = {"disable_radix_cache": True, "max_total_tokens": 2048, "threads": args.threads, "exact": args.exact}
    config = peft.LoraConfig(r=args.rank, target_modules="all-linear", init_lora_weights=False)
    with tempfile.TemporaryDirectory() as folder:
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(args.model), config).save_pretrained(
            folder
        )
        adapted = seamline.Engine(args.model, lora_paths=[f"{name}={folder}" for name in "abcd"], **flags)

    shares = {}
    print("| Workload | Base, tokens/s | Adapted | Share, median of rounds |\n|---|---|---|---|")
    with adapted, seamline.Engine(args.model, **flags) as base:
        for name, (adapters, prompt, new, which) in WORKLOADS.items():
            turns = [(base, [None] * len(adapters)), (adapted, adapters)]
            rounds = [[speeds(*turn, prompt, new)[which] for turn in turns] for _ in range(1 + args.rounds)][1:]
            plain, ours = map(statistics.median, zip(*rounds, strict=True))
            shares[name] = statistics.median(second / first for first, second in rounds)
            print(f"| {name} | {plain:.0f} | {ours:.0f} | {shares[name]:.2f} |", flush=True)
    sys.exit(None if shares["Decode"] > TARGET else f"Decode is below its target of {TARGET}.")


if __name__ == "__main__":
    main()
