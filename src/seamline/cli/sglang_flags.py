"""SGLang's flags that are not ours, so that a launch line either carries over or hears which flag does not."""

import argparse
import logging
from importlib.resources import files
from typing import Any

from seamline.errors import InputError

logger = logging.getLogger("seamline")

ALIASES = {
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
NEEDLESS = {  # switches that are accepted with a note
    "--enable-metrics": "/metrics is always served",
    "--enable-cache-report": "cached_tokens is always reported",
    "--enable-multimodal": "a model that can take images always does",
    "--enable-mixed-chunk": "prefills and decodes always share steps",
    "--sleep-on-idle": "idle ranks always sleep",
    "--skip-server-warmup": "no request is run at the start",
    "--trust-remote-code": "a checkpoint's code never runs",
}
INSTEAD = {
    "--mem-fraction-static": "Size the cache with --max-total-tokens.",
    "--max-prefill-tokens": "Use --chunked-prefill-size.",
    "--attention-backend": "Use --kernels.",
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
    "--ssl-certfile": "Put a proxy in front for TLS.",
    "--ssl-keyfile": "Put a proxy in front for TLS.",
}


def sglang_flags() -> list[str]:
    lines = files(__package__).joinpath("sglang_flags.txt").read_text().splitlines()
    return [f"--{name}" for line in lines if not line.startswith("#") for name in line.split()]


def add_sglang_flags(parser: argparse.ArgumentParser) -> None:
    """Call it last: whatever the parser lacks by then is absent. None of these shows in --help."""
    ours = parser._option_string_actions
    for name in sglang_flags():
        if name in ALIASES:
            ours[name] = ours[ALIASES[name]]
        elif name not in ours:
            values = 0 if name in NEEDLESS else "*"
            parser.add_argument(name, action=_NotOurs, nargs=values, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


class _NotOurs(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **named: Any) -> None:
        (name,) = self.option_strings
        if name not in NEEDLESS:
            remedy = INSTEAD.get(name, f"Leave it out; `{parser.prog} --help` lists the flags that it has.")
            raise InputError(f"{name} is a flag of SGLang that Seamline does not have. {remedy}")
        logger.warning("%s changes nothing, since %s.", name, NEEDLESS[name])
