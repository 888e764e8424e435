"""Who is measured, with which settings, and how each one's process is started."""

import ctypes.util
import json
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Model, Workload
from seamline import _native
from seamline.engine.preparation.cores import Machine

log = logging.getLogger(__name__)

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".peers"
# Trials hold for one instruction set: what suits a peer on AVX2 can slow it severalfold on another CPU.
TUNING = Path(__file__).with_name("tuning") / f"{_native.instruction_sets()[0]}.json"
_MACHINE = Machine.detect()
CORES = _MACHINE.cores[: _MACHINE.usable]  # as many as Seamline takes by default

GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_K_M")  # of the files that both Seamline and llama.cpp run

# What `tune` tries for each peer. The first value of each setting is where it starts.
CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama_cpp": {
        "weights": ("BF16", "F16"),
        "flash_attention": (True, False),
        "cache": ("F16", "F32", "BF16"),
        "microbatch": (512, 128),
        "unified_cache": (False, True),
        "mmap": (True, False),
        "pinned": (True, False),
    },
    "vllm": {
        "dtype": ("bfloat16", "float16"),
        "eager": (False, True),
        "one_process": (True, False),
        "openmp": ("intel", "gnu"),
        "pinned": (True, False),
    },
}


@dataclass(frozen=True)
class Contender:
    name: str
    driver: str
    fixed: Mapping[str, Any] = field(default_factory=dict)
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    def settings(self, model: Model, workload: Workload) -> dict[str, Any]:
        """Seamline's defaults, or a peer's fastest trial on this workload (or on the one that it is grown from).

        Trials are slow on a large model, so one that has none takes SmolLM2's.
        """
        tuning = json.loads(TUNING.read_text()) if TUNING.exists() else {}
        trials = tuning.get(model.name, {}).get(self.driver) or tuning.get("smollm2", {}).get(self.driver, {})
        tried = trials.get(workload.name) or trials.get(workload.grown_from)
        best = max(tried, key=lambda trial: trial["tokens_per_s"])["changes"] if tried else {}
        return {**starting_settings(self.driver), **best, **self.fixed}


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("seamline", "seamline"),
        Contender("seamline-exact", "seamline", {"exact": True}),
        Contender("seamline-tp2", "seamline", {"tp_size": 2}),
        Contender("seamline-tp2-exact", "seamline", {"tp_size": 2, "exact": True}),
        Contender("seamline-tp8", "seamline", {"tp_size": 8}, workloads=("decode",)),
        Contender("seamline-int8", "seamline", {"quantization": "int8"}),
        Contender("seamline-int4", "seamline", {"quantization": "int4"}),
        Contender("seamline-fp8", "seamline", {"quantization": "fp8"}),
        Contender("seamline-kv-int8", "seamline", {"kv_cache_dtype": "int8"}),
        *(Contender(f"seamline-{weights.lower()}", "seamline", {"weights": weights}) for weights in GGUF_TYPES),
        Contender("llama.cpp", "llama_cpp"),
        *(Contender(f"llama.cpp-{weights.lower()}", "llama_cpp", {"weights": weights}) for weights in GGUF_TYPES),
        Contender("llama.cpp-kv-q8_0", "llama_cpp", {"cache": "Q8_0", "flash_attention": True}),
        Contender("llama.cpp-k-q8_0", "llama_cpp", {"cache": "Q8_0", "value_cache": "F16", "flash_attention": True}),
        Contender("vllm", "vllm"),
    )
}


def starting_settings(driver: str) -> dict[str, Any]:
    return {name: values[0] for name, values in CHOICES.get(driver, {}).items()}


def launch(driver: str, model: Model, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """A worker's command line and environment. Settings that act through the environment go no further."""
    arguments = dict(settings)
    arguments["path"] = str(model.as_gguf(arguments.pop("weights")) if "weights" in settings else model.folder)
    python, environment = Path(sys.executable), {}
    if driver == "llama_cpp":
        python = PEERS / "llama/bin/python"
        arguments["threads"] = len(CORES)
        environment = {"OMP_PROC_BIND": str(arguments.pop("pinned")).lower()}
    elif driver == "vllm":
        python = PEERS / "vllm/bin/python"
        environment = _vllm_environment(*map(arguments.pop, ("one_process", "openmp", "pinned")))
    if not python.exists():
        raise FileNotFoundError(f"{python} does not exist. Run `make peers`, or choose other --engines.")
    return [str(python), "-m", f"benchmarks.drivers.{driver}", json.dumps(arguments)], {**os.environ, **environment}


def _vllm_environment(one_process: bool, openmp: str, pinned: bool) -> dict[str, str]:
    cores = ",".join(map(str, CORES))
    intel = PEERS / "vllm/lib/libiomp5.so"
    uses_intel = openmp == "intel" and intel.exists()
    # vLLM's manual asks for these two libraries.
    if not (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
        log.warning("vLLM runs without tcmalloc, which may slow it. Debian's package is libtcmalloc-minimal4.")
    preload = [tcmalloc, intel if uses_intel else None]
    environment = {
        "LD_PRELOAD": ":".join(str(library) for library in preload if library),
        "PATH": f"{PEERS / 'vllm/bin'}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": str(len(CORES)),
        "VLLM_CPU_OMP_THREADS_BIND": cores if pinned else "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not one_process)),
        "VLLM_CACHE_ROOT": str(PEERS / "vllm-cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(PEERS / "vllm-cache/inductor"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if one_process and pinned:
        # vLLM sets these only for workers that it spawns. Both OpenMP libraries are loaded, and if GNU's pins the
        # first thread, Intel's sees a single core.
        for_intel = {"KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{cores}]", "KMP_BLOCKTIME": "5"}
        environment |= for_intel if uses_intel else {"GOMP_CPU_AFFINITY": cores}
    return environment
