"""What to tell someone who gives a flag that Seamline does not have. A hint names only flags that are then accepted."""

import difflib
import re
from collections.abc import Collection

_FLAG = re.compile(r"--[a-z][a-z0-9-]*")
_LEAST_LIKENESS = 0.8

ALIASES = {  # SGLang's other names for flags of ours. `seamline serve` accepts them
    "--model": "--model-path",
    "--tensor-parallel-size": "--tp-size",
    "--data-parallel-size": "--dp-size",
    "--pipeline-parallel-size": "--pp-size",
    "--expert-parallel-size": "--ep-size",
    "--ep": "--ep-size",
    "--attention-data-parallel-size": "--attn-dp-size",
    "--attention-context-parallel-size": "--attn-cp-size",
    "--moe-data-parallel-size": "--moe-dp-size",
    "--nccl-init-addr": "--dist-init-addr",
    "--speculative-draft-model": "--speculative-draft-model-path",
}
NEEDLESS = {  # SGLang's switches that change nothing here, and why. `seamline serve` accepts them with a note
    "--enable-metrics": "/metrics is always served",
    "--enable-cache-report": "cached_tokens is always reported",
    "--enable-multimodal": "a model that can take images always does",
    "--enable-mixed-chunk": "prefills and decodes always share steps",
    "--sleep-on-idle": "idle ranks always sleep",
    "--skip-server-warmup": "no request is run at the start",
    "--trust-remote-code": "a checkpoint's code never runs",
}
INSTEAD = {  # everyday flags of other engines, and what to do here
    "SGLang": {
        "--mem-fraction-static": "Size the cache with --max-total-tokens.",
        "--max-prefill-tokens": "Use --chunked-prefill-size.",
        "--attention-backend": "Use --kernels.",
        "--disable-cuda-graph": "Use --disable-replay.",
        "--base-gpu-id": "Choose among GPUs with CUDA_VISIBLE_DEVICES.",
        "--download-dir": "Set HF_HUB_CACHE.",
        "--revision": "Download that revision, and give its folder.",
        "--tokenizer-path": "Put the tokenizer in the model's folder.",
        "--speculative-num-draft-tokens": "A draft is a chain, and --speculative-num-steps sets its length.",
        "--speculative-eagle-topk": "Leave it out: a draft is a chain, as with a value of 1.",
        "--max-lora-rank": "Leave it out: each adapter brings its own rank.",
        "--lora-target-modules": "Leave it out: each adapter names its own modules.",
        "--max-loras-per-batch": "Leave it out: a batch may mix all loaded adapters.",
        "--dist-timeout": "Use --watchdog-timeout.",
        "--nccl-port": "Use --dist-init-addr on several hosts. One host needs no port.",
        "--log-requests": "Use --log-level info.",
        "--ssl-certfile --ssl-keyfile": "Put a proxy in front for TLS.",
    },
    "vLLM": {
        "--max-model-len": "Use --context-length.",
        "--max-num-seqs": "Use --max-running-requests.",
        "--max-num-batched-tokens": "Use --chunked-prefill-size.",
        "--enable-chunked-prefill": "Prefills are chunked by default, as --chunked-prefill-size says.",
        "--no-enable-chunked-prefill": "Give --chunked-prefill-size the value -1.",
        "--enable-prefix-caching": "Prefixes are cached by default, and --disable-radix-cache turns that off.",
        "--no-enable-prefix-caching": "Use --disable-radix-cache.",
        "--gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override": (
            "Size the cache with --max-total-tokens."
        ),
        "--block-size": "Leave it out: the cache's pages have a fixed size.",
        "--swap-space": "Leave it out: a preempted request is computed again.",
        "--lora-modules": "Use --lora-paths, with NAME=PATH for each adapter.",
        "--max-loras --max-cpu-loras": "Leave it out: a batch may mix all adapters of --lora-paths.",
        "-tp": "Use --tp-size.",
        "-pp": "Use --pp-size.",
        "-dp": "Use --dp-size.",
        "-q": "Use --quantization.",
        "--enable-expert-parallel": "Give --ep-size the number of ranks that share out the experts.",
        "--distributed-executor-backend": "Leave it out: Seamline starts its own ranks, on as many hosts as --nnodes.",
        "--master-addr --master-port": "Use --dist-init-addr, with HOST:PORT.",
        "--speculative-config --speculative-model --num-speculative-tokens": (
            "Use --speculative-algorithm, with --speculative-draft-model-path and --speculative-num-steps."
        ),
        "--hf-overrides --rope-scaling --rope-theta": "Put the config's keys in --json-model-override-args.",
        "--seed": "Use --random-seed.",
        "--enforce-eager": "Use --disable-replay.",
        "--tokenizer": "Put the tokenizer in the model's folder.",
        "--mm-processor-kwargs": "Limit an image's size with --max-image-tokens.",
        "--generation-config": "Use --sampling-defaults.",
        "--enable-auto-tool-choice": "Leave it out: tool calls are parsed by default, as --tool-call-parser says.",
        "--enable-reasoning": "Leave it out: reasoning is split off by default, as --reasoning-parser says.",
        "--guided-decoding-backend --structured-outputs-config": "Leave it out: grammars always use llguidance.",
        "--enable-prompt-tokens-details": "Leave it out: cached tokens are always reported.",
        "--uvicorn-log-level --enable-log-requests --disable-log-requests": "Use --log-level; info logs each request.",
    },
}


def refusal(given: str, accepted: Collection[str], taker: str) -> str:
    """The error for a flag or a keyword. `accepted` are the flags of `taker`, as the command line spells them."""
    name = _normal(given)

    def usable(hint: str) -> bool:
        return set(_FLAG.findall(hint)) <= set(accepted)

    def as_given(hint: str) -> str:
        return hint if given.startswith("-") else _FLAG.sub(lambda flag: flag[0][2:].replace("-", "_"), hint)

    for engine, remedies in INSTEAD.items():
        for names, remedy in remedies.items():
            if name in map(_normal, names.split()) and usable(remedy):
                return f"{given} is a flag of {engine} that Seamline does not have. {as_given(remedy)}"
    hints = [f"Use {ALIASES[name]}."] if name in ALIASES else []
    hints += [f"Leave it out, since {NEEDLESS[name]}."] if name in NEEDLESS else []
    hints += [f"Did you mean --{close}?" for close in _closest(name, accepted)]
    hint = next(filter(usable, hints), None)
    lister = taker if given.startswith("-") else "seamline generate"
    return f"`{taker}` has no flag {given}. {as_given(hint) if hint else f'`{lister} --help` lists them.'}"


def _normal(flag: str) -> str:
    """`tp_size`, `--tp_size` and `-tp-size` all mean `--tp-size`."""
    return "--" + flag.lstrip("-").replace("_", "-").lower()


def _closest(name: str, flags: Collection[str]) -> list[str]:
    """Without their dashes, which would make any two short flags look alike."""
    return difflib.get_close_matches(name[2:], [flag[2:] for flag in flags], 1, _LEAST_LIKENESS)
