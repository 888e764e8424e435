"""One mid-sized random checkpoint for each kind of mixer: decode beside memory bandwidth, prefill beside transformers.

python -m benchmarks.mixers [KIND ...]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

import seamline
from benchmarks.machine import gauge
from seamline.engine.preparation.memory import memory_per_rank

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 512, 32, 5

# The mixers have their published head sizes. The FFNs are dense and small, so that the mixers do most of the work.
COMMON = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 2048, "tie_word_embeddings": False}
LATENT = {
    "num_hidden_layers": 16,
    "first_k_dense_replace": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "mla": ("deepseek_v3", LATENT),
    "dsa": ("glm_moe_dsa", LATENT | {"index_n_heads": 16, "index_topk": 256, "index_topk_freq": 2}),
    "mamba2": ("nemotron_h", {"hybrid_override_pattern": "MM-MM*" * 3, "mamba_num_heads": 64, "head_dim": 64}),
    "delta": ("qwen3_5_text", {"num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2}),
}


def random_model(kind: str) -> Any:
    name, sizes = KINDS[kind]
    with no_init_weights():
        config = transformers.AutoConfig.for_model(name, **COMMON, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    noise = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).repeat(64).bfloat16()
    for index, weight in enumerate(model.parameters()):
        values = noise[index : index + weight.numel()].view_as(weight)
        weight.data.copy_(values * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1 + values / 10)
    return model


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(kind: str, ceilings: Callable[[], dict[str, float]]) -> str:
    model, prompt = random_model(kind), list(range(100, 100 + PROMPT_TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engine = seamline.Engine(folder, disable_radix_cache=True, max_total_tokens=1024, max_running_requests=1)
    with engine:
        deployment, sampling = engine.deployment, {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        [memory] = memory_per_rank(deployment.rank_config.settings, deployment.config, deployment.decoder)
        prefills, decodes, theirs, bandwidths = [], [], [], []
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            stamps = [time.perf_counter() for _ in engine.generate(None, sampling, prompt, stream=True)]
            prefills.append(stamps[0] - start)
            decodes.append((stamps[-1] - stamps[0]) / (NEW_TOKENS - 1))
            bandwidths.append(ceilings()["bytes_per_s"])
            with torch.inference_mode():
                theirs.append(seconds(lambda: model(torch.tensor([prompt]), logits_to_keep=1)))
    prefill, decode, peer, bytes_per_s = (
        statistics.median(each[1:]) for each in (prefills, decodes, theirs, bandwidths)
    )
    # A step reads one row of the embedding. Caches and state are left out, which understates the share.
    read_bytes = memory.weight_bytes - model.get_input_embeddings().weight.nbytes
    return (
        f"| {kind} | {sum(map(torch.numel, model.parameters())) / 1e6:.0f} M | {1 / decode:.1f} "
        f"| {read_bytes / decode / bytes_per_s:.0%} of {bytes_per_s / 1e9:.0f} GB/s "
        f"| {PROMPT_TOKENS / prefill:.0f} | {peer / prefill:.1f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"any of {', '.join(KINDS)}")
    kinds = parser.parse_args().kinds or KINDS
    transformers.logging.disable_progress_bar()
    print("| mixer | parameters | decode, tokens/s | of bandwidth | prefill, tokens/s | against transformers |")
    print("|---|---|---|---|---|---|")
    with gauge() as ceilings:
        for kind in kinds:
            print(measure(kind, ceilings), flush=True)


if __name__ == "__main__":
    main()
