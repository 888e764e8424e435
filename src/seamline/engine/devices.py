"""Settles `--device` and `--kernels`, and finds the memory that this host's ranks have."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from seamline.engine.hosts import ranks_on
from seamline.engine.memory import available_bytes
from seamline.engine.settings import Settings
from seamline.errors import InputError

logger = logging.getLogger("seamline")

NVIDIA_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # without one, `auto` need not ask PyTorch


def place(settings: Settings) -> tuple[Settings, list[int]]:
    """The settings without `auto` in either, and the free bytes of the host or else of each rank's device."""
    if settings.device != "auto":
        return _place_on(settings.device, settings)
    if settings.kernels != "cpu" and any(driver.exists() for driver in NVIDIA_DRIVERS):
        try:
            return _place_on("cuda", settings)
        except InputError as error:
            logger.warning("Running on the CPU. %s", error)
    return _place_on("cpu", settings)


def _place_on(device: str, settings: Settings) -> tuple[Settings, list[int]]:
    has_triton = find_spec("triton") is not None
    best = "cpu" if device == "cpu" else "triton" if device == "cuda" and has_triton else "reference"
    kernels = best if settings.kernels == "auto" else settings.kernels
    _check_flags(device, kernels, settings)
    memory = [available_bytes()] if device == "cpu" else _device_memory(device, settings)
    if kernels == "triton" and not has_triton:
        raise InputError("--kernels triton needs Triton. Install it with `pip install 'seamline[cuda]'`.")
    if device != "cpu" and kernels == "reference" and settings.layout.exact:
        raise InputError(f"--exact on {device} needs the Triton kernels: `pip install 'seamline[cuda]'`, on cuda.")
    return replace(settings, device=device, kernels=kernels, pad_steps=settings.pad_steps or device != "cpu"), memory


def _check_flags(device: str, kernels: str, settings: Settings) -> None:
    if not device.isidentifier():
        raise InputError(
            f"--device cannot be {device!r}. Name only its kind, such as cuda. "
            "Ranks take the devices in order, and CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    needs = {
        "--kernels cpu": (kernels == "cpu", ["cpu"]),
        "--kernels triton": (kernels == "triton", ["cuda", "cpu"]),
        f"--transport {settings.transport}": (settings.transport in ("shm", "gloo"), ["cpu"]),
        "--transport nccl": (settings.transport == "nccl", ["cuda"]),
        f"--quantization {settings.quantization}": (settings.quantization in ("int8", "int4"), ["cpu"]),
    }
    for flag, (given, devices) in needs.items():
        if given and device not in devices:
            raise InputError(f"{flag} does not run on {device}. Leave it out, or use --device {devices[0]}.")
    if settings.pad_steps and settings.transport == "shm":
        raise InputError("--pad-steps does not run over --transport shm. Use gloo or local.")


def _device_memory(device: str, settings: Settings) -> list[int]:
    wanted = 1 if settings.in_process else len(ranks_on(settings))
    found = _probe(device, wanted, settings.in_process)
    if found is None:
        raise InputError(
            f"PyTorch knows no device {device!r}. Use auto, cpu, cuda, xpu or mps, "
            "or install the package that adds it, such as torch_npu for npu."
        )
    if not found:
        raise InputError(
            f"PyTorch finds no {device} device here. Check the driver and that this build of PyTorch has {device}, "
            "or use --device cpu."
        )
    if len(found) < wanted:
        raise InputError(
            f"{wanted} ranks need a {device} device each, and this host has {len(found)}. "
            "Use fewer ranks, or --transport local to run them all on one."
        )
    return [available_bytes() if free is None else free for free in found]


def _probe(device: str, most: int, in_process: bool) -> list[int | None] | None:
    """Asking a device takes some of its memory for good, so a process that runs no rank has another ask."""
    if in_process:
        from seamline.engine.device_probe import free_bytes

        return free_bytes(device, most)
    command = [sys.executable, "-P", str(Path(__file__).with_name("device_probe.py")), device, str(most)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise InputError(f"PyTorch cannot open the {device} devices: {cause} Mend that, or use --device cpu.")
    found: list[int | None] | None = json.loads(probe.stdout.splitlines()[-1])
    return found
