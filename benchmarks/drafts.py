"""N-gram drafts beside plain decoding, where the answer copies the prompt, and where no draft is ever accepted.

python -m benchmarks.drafts [MODEL]
"""

import argparse
import random
import statistics
import time
from typing import Any

from examples.drafts import COPY_AND_EDIT
from seamline.engine.engine import Engine
from seamline.engine.requests.request import Acceptance

NEW_TOKENS, ROUNDS = 160, 9


def workloads(engine: Engine) -> dict[str, tuple[list[int], dict[str, Any]]]:
    """In the last, two drawn tokens nearly always stand in the prompt, followed by one that cannot be drawn."""
    rng, drawn, never = random.Random(0), range(1000, 1014), 2000
    pairs = [token for first in drawn for second in drawn for token in (first, second, never)]
    sampled = {"temperature": 1, "sampling_seed": 0, "ignore_eos": True}
    forced = sampled | {"temperature": 6, "logit_bias": dict.fromkeys(drawn, 100)}
    chat = engine.tokenizer.encode_chat
    return {
        "copy and edit": (chat([{"role": "user", "content": COPY_AND_EDIT}]), {"temperature": 0}),
        "a story": (
            chat([{"role": "user", "content": "Write a story about a lighthouse."}]),
            sampled,
        ),
        "misleading prompt": (pairs + rng.sample(drawn, 2), forced),
    }


def seconds_a_token(engine: Engine, prompt: list[int], sampling: dict[str, Any]) -> tuple[float, float, Acceptance]:
    """Of the whole request, and of its decode alone."""
    [request] = engine.prepare(None, sampling | {"max_new_tokens": NEW_TOKENS}, prompt)
    start = time.monotonic()
    list(engine.run([request]))
    whole, decode = (request.finished_at - since for since in (start, request.first_token_at))
    return whole / request.completion_tokens, decode / (request.completion_tokens - 1), request.acceptance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model, flags = parser.parse_args().model, {"disable_radix_cache": True, "max_total_tokens": 1024}
    print("| prompt | drafted | accepted | speed of the request | of its decode |\n|---|---|---|---|---|")
    with Engine(model, **flags) as plain, Engine(model, speculative_algorithm="NGRAM", **flags) as drafting:
        for name, work in workloads(plain).items():
            # In turns, so that a machine's drift meets both alike. The first round warms up.
            _, *rounds = [(seconds_a_token(plain, *work), seconds_a_token(drafting, *work)) for _ in range(1 + ROUNDS)]
            whole, decode = (statistics.median(theirs[at] / ours[at] for theirs, ours in rounds) for at in (0, 1))
            counts = rounds[0][1][2]
            print(f"| {name} | {counts.drafted} | {counts.accepted} | {whole:.2f} | {decode:.2f} |", flush=True)


if __name__ == "__main__":
    main()
