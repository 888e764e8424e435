"""The models and the workloads, the same for every engine."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.llama_cpp_files import STORE, gguf_file
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import SINGLE
from seamline.checkpoint.header import read_header
from seamline.checkpoint.locate import locate


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    hub_id: str
    rounds: int

    @property
    def folder(self) -> Path:
        return locate(self.hub_id, weights=True)

    def as_gguf(self, weights: str) -> Path:
        return gguf_file(self.folder, STORE / self.name, weights)

    @property
    def config(self) -> Config:
        return Config.read(self.folder)

    @property
    def checkpoint_bytes(self) -> int:
        return (self.folder / SINGLE).stat().st_size

    @property
    def cache_bytes_per_token(self) -> int:
        """Keys and values of 16 bits."""
        size = self.config.size
        width = size("hidden_size") // size("num_attention_heads") * size("num_key_value_heads")
        return 2 * 2 * width * size("num_hidden_layers")

    def bytes_per_decode_step(self, context: int) -> float:
        """What one token must read: the cache, its chosen experts, and all other weights, since the head is tied."""
        size = self.config.size
        chosen = size("num_experts_per_tok", default=1) / size("num_local_experts", default=1)
        tensors = read_header(self.folder / SINGLE).values()
        weights = sum(tensor.size_bytes * (chosen if len(tensor.shape) == 3 else 1) for tensor in tensors)
        return weights + context * self.cache_bytes_per_token

    def multiply_adds(self, workload: "Workload") -> float:
        """The work in a whole run: the layers' weights and attention for every row, and the head for each new token."""
        size = self.config.size
        head = size("vocab_size") * size("hidden_size")
        rows = workload.prompt_tokens + workload.new_tokens - 1
        each_row = self.bytes_per_decode_step(0) / 2 - head + size("num_hidden_layers") * size("hidden_size") * rows
        return workload.requests * (rows * each_row + workload.new_tokens * head)


@dataclass(frozen=True)
class Timing:
    """One run, on a clock that starts when the prompts are handed to the engine as token ids."""

    first_s: float  # until every request has its first token
    total_s: float  # until the last token of all
    late_tokens: int  # the tokens that arrived between the two


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    requests: int
    prompt_tokens: int
    new_tokens: int  # The first comes from the prefill, so 64 decode steps give 65.
    timed: Literal["prefill", "decode", "both"]
    grown_from: str | None = None  # the workload of a tenth the size

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """New random prompts at each call, so that no prefix cache helps. The lowest ids are special tokens."""
        return [random.choices(range(100, vocabulary), k=self.prompt_tokens) for _ in range(self.requests)]

    def rate(self, timing: Timing) -> float:
        """Tokens a second: prompt tokens of a prefill, and otherwise new tokens."""
        if self.timed == "prefill":
            return self.requests * self.prompt_tokens / timing.first_s
        if self.timed == "decode":
            return timing.late_tokens / (timing.total_s - timing.first_s)
        return self.requests * self.new_tokens / timing.total_s


MODELS = {
    model.name: model
    for model in (
        Model("smollm2", "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", rounds=5),
        Model("granite", "Granite 3.1 1B-A400M", "ibm-granite/granite-3.1-1b-a400m-instruct", rounds=3),
    )
}
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", "Decode", 1, 128, 65, "decode"),
        Workload("prefill", "512-token prefill", 1, 512, 1, "prefill"),
        Workload("batch", "16 at once", 16, 32, 33, "decode"),
        Workload("long", "5,120-token prefill", 1, 5120, 1, "prefill", grown_from="prefill"),
        # An engine may decode the first of these while it prefills the last, so only the whole can be timed fairly.
        Workload("crowd", "160 at once", 160, 32, 33, "both", grown_from="batch"),
    )
}
USUAL = tuple(name for name, workload in WORKLOADS.items() if not workload.grown_from)
LARGE = tuple(name for name in WORKLOADS if name not in USUAL)
WARM_UP = Workload("warm-up", "Warm-up", 2, 32, 4, "both")
