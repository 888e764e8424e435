"""Settles `--device` and `--kernels`, and finds the memory that this host's ranks have."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from seamline.engine.preparation.arithmetic import arithmetics_of, shared_arithmetics
from seamline.engine.preparation.cgroups import available_bytes
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.settings import Settings
from seamline.errors import InputError

logger = logging.getLogger("seamline")

NVIDIA_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
TRITON_CAPABILITY, TRITON_SHARED_BYTES = 90, 160 << 10  # what the kernels' instructions and largest tiles need


@dataclass(frozen=True)
class Device:
    free_bytes: int | None  # None if it uses the host's memory
    index: int | None = None  # among its kind
    name: str = ""
    capability: int = 0  # of an NVIDIA card, as in sm_90
    shared_bytes: int = 0  # the most that one of its programs can have


@dataclass(frozen=True)
class DeviceChoice:
    settings: Settings  # without `auto` for the device or the kernels
    free_bytes: list[int]  # of the host, or else of each rank's device
    device_index: int | None  # of ranks that run in this process
    arithmetics: list[str]  # those that all these devices can do, the fastest first


def choose_devices(settings: Settings) -> DeviceChoice:
    device = _implied_device(settings) if settings.device == "auto" else settings.device
    has_triton = find_spec("triton") is not None
    kernels = _kernels(device, settings, has_triton)
    _check_flags(device, kernels, settings)
    found = [Device(None)] if device == "cpu" else _find_devices(device, settings)
    if kernels == "triton" and not has_triton:
        raise InputError("--kernels triton needs Triton. Install it with `pip install triton`.")
    if kernels == "triton" and device == "cuda":
        _check_cards(found)
    if device != "cpu" and kernels == "reference" and settings.exact:
        raise InputError(f"--exact on {device} needs the Triton kernels: `pip install triton`, on cuda.")
    settings = replace(settings, device=device, kernels=kernels, pad_steps=settings.pad_steps or device != "cpu")
    return DeviceChoice(
        settings,
        [available_bytes() if each.free_bytes is None else each.free_bytes for each in found],
        found[0].index if settings.in_process else None,
        shared_arithmetics({f"{device} {each.index}": arithmetics_of(settings, each.capability) for each in found}),
    )


def check_device(settings: Settings, device: str) -> None:
    """Refuse the flags that cannot run on a kind of device, which need not be in this machine."""
    _check_flags(device, _kernels(device, settings, has_triton=True), settings)


def _kernels(device: str, settings: Settings, has_triton: bool) -> str:
    if settings.kernels != "auto":
        return settings.kernels
    return "cpu" if device == "cpu" else "triton" if device == "cuda" and has_triton else "reference"


def _implied_device(settings: Settings) -> str:
    """The GPU path has never met a GPU, so a program gets it only by asking."""
    if settings.kernels == "triton" or settings.transport == "nccl":
        return "cuda"
    if any(driver.exists() for driver in NVIDIA_DRIVERS):
        logger.warning("Running on the CPU. This host has an NVIDIA driver: --device cuda tries its GPUs.")
    return "cpu"


def _check_cards(cards: list[Device]) -> None:
    for card in cards:
        if card.capability < TRITON_CAPABILITY or card.shared_bytes < TRITON_SHARED_BYTES:
            raise InputError(
                f"The Triton kernels need sm_{TRITON_CAPABILITY} or later with {TRITON_SHARED_BYTES >> 10} KiB of "
                f"shared memory, as on an H100. GPU {card.index} ({card.name}) is sm_{card.capability} with "
                f"{card.shared_bytes >> 10} KiB. Use --kernels reference, which is slow, or --device cpu."
            )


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


def _find_devices(device: str, settings: Settings) -> list[Device]:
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
    return found


def _probe(device: str, most: int, in_process: bool) -> list[Device] | None:
    """Asking a device takes some of its memory for good, so a process that runs no rank has another ask."""
    if in_process:
        from seamline.engine.preparation.device_probe import probe

        found = probe(device, None)
    else:
        found = json.loads(_probe_apart(device, most))
    return None if found is None else [Device(**facts) for facts in found]


def _probe_apart(device: str, most: int) -> str:
    command = [sys.executable, "-P", str(Path(__file__).with_name("device_probe.py")), device, str(most)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise InputError(f"PyTorch cannot open the {device} devices: {cause} Mend that, or use --device cpu.")
    return probe.stdout.splitlines()[-1]
