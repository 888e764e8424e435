"""Compiles for an H100, without one, every launch that the kernel cases and some full-size models make.

    python -m tests.kernels.triton.compile cases models

Weights lie on PyTorch's meta device and nothing runs, but the engine traces its steps as ever. So each kernel is
specialised on the very arguments that it would get.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

import seamline
from seamline.kernels.program import OneByOne
from seamline.kernels.reference.backend import ReferenceBackend
from seamline.kernels.sampling import SampleResult
from seamline.kernels.triton.backend import TritonBackend
from seamline.kernels.triton.launch import Launch
from tests.advice.models import DEEPSEEK_V3, LLAMA_8B
from tests.kernels.rig import Rig
from tests.kernels.triton.cases import CASES
from tests.kernels.triton.command import Checks, main
from tests.planning.families import CONFIGS

SHARED_BYTES = 227 << 10  # the most for one program
GRID = (2**31 - 1, 65535, 65535)
QWEN3_30B = CONFIGS["qwen3_moe"] | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}
MODELS = {
    "llama-3.1-8b": LLAMA_8B,
    "qwen3-30b-a3b": QWEN3_30B,
    "deepseek-v3": DEEPSEEK_V3 | {"first_k_dense_replace": 1},
}


class AbsentH100:
    """All that Triton asks of a driver in order to compile."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Tracing(TritonBackend):
    """Keeps every launch, and runs none."""

    def __init__(self, dtype, exact):
        super().__init__("meta", dtype, exact)
        self.device, self.launches = "cpu", []

    def pack(self, weights, *layout):
        return ReferenceBackend("meta").pack((), *layout)

    def program(self, ops):
        self.launches += (op for op in ops if isinstance(op, Launch))
        return OneByOne([])

    def start_sampling(self, logits, draws):
        return lambda: [SampleResult(0) for _ in draws]


def compile_all(launches, exact):
    """Returns a line on each distinct kernel."""
    kernels = {}
    for launch in launches:
        assert all(map(evenly_nested, launch.arguments)), f"Triton 3.6 would misread {launch.kernel}."
        kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
        assert kernel.metadata.shared <= SHARED_BYTES, f"{kernel.name} needs {kernel.metadata.shared} shared bytes."
        assert all(size <= most for size, most in zip(launch.grid, GRID, strict=False)), f"{kernel.name}'s grid."
        assert ".tf32" not in kernel.asm["ptx"], f"{kernel.name} rounds float32 to TF32."
        if exact and launch.options.get("OPERAND") == triton.language.bfloat16 and "OUTPUTS" in launch.options:
            assert "wgmma.mma_async" in kernel.asm["ptx"], f"{kernel.name} sums by another instruction in this batch."
        kernels[kernel.hash] = kernel, launch
    return [describe(*each) for each in kernels.values()]


def evenly_nested(argument):
    inner = [each for each in argument if isinstance(each, tuple)] if isinstance(argument, tuple) else []
    return not inner or (len(inner) == len(argument) and all(map(evenly_nested, inner)))


def describe(kernel, launch):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    tile = " ".join(f"{name}={value}" for name, value in launch.options.items() if name.isupper())
    memory = f"{kernel.metadata.shared} shared, {registers} registers, {spilled} spilled"
    return f"{kernel.name} {launch.grid}: {memory}; {tile}"


def cases(device: str) -> Checks:
    def check(name, rows, exact):
        backend = Tracing("bfloat16", exact)
        Rig(backend, rows).run(CASES[name].call)
        compile_all(backend.launches, exact)

    for name, (rows, exact) in product(CASES, ((1, False), (53, True))):
        yield f"{name} {rows}", partial(check, name, rows, exact)


def models(device: str) -> Checks:
    """Two layers, at a prefill of so many rows and at decode."""

    def check(name, rows, **flags):
        backend = Tracing(flags["dtype"], flags["exact"])
        sizes = {"max_total_tokens": 16384, "chunked_prefill_size": 8192, "max_running_requests": 4}
        with (
            tempfile.TemporaryDirectory() as folder,
            patch("seamline.engine.supervision.local_workers.open_backend", return_value=backend),
            patch("seamline.engine.preparation.devices.available_bytes", return_value=1 << 40),
        ):
            Path(folder, "config.json").write_text(json.dumps(MODELS[name] | {"num_hidden_layers": 2}))
            flags |= {"load_format": "dummy", "device": "cpu", "kernels": "triton", "pad_steps": True}
            with seamline.Engine(folder, transport="local", **sizes, **flags) as engine:
                engine.generate(input_ids=[5] * rows, sampling_params={"max_new_tokens": 2, "ignore_eos": True})
        assert any(launch.kernel.__name__ == "_attend" for launch in backend.launches)
        return compile_all(backend.launches, flags["exact"])

    for name, exact, rows in product(MODELS, (False, True), (1, 32, 256, 8192)):
        yield f"{name} {rows}{' exact' * exact}", partial(check, name, rows, dtype="bfloat16", exact=exact)
    for name in MODELS:
        yield f"{name} 256 float32", partial(check, name, 256, dtype="float32", exact=True)
        yield f"{name} 256 on 3 ranks", partial(check, name, 256, dtype="bfloat16", exact=True, tp_size=3)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentH100())
    sys.exit(main(__doc__, cases, models))
