"""Which device the flags choose, what they refuse, and how devices' memory sizes the caches."""

import subprocess
import sys
from pathlib import Path

import pytest

import seamline
from seamline.engine import devices
from seamline.engine.deployment import prepare
from seamline.engine.settings import Settings
from tests.devices.gpu_check import ROOT, WITHOUT_THEM

GB = 10**9


@pytest.fixture
def gpus(monkeypatch):
    """The free bytes of each GPU of a host that seems to have them."""
    free = []
    monkeypatch.setattr(devices, "NVIDIA_DRIVERS", [Path("/")])
    monkeypatch.setattr(devices, "_probe", lambda device, most, in_process: free[:most])
    return free


def job_of(folder, **flags):
    return prepare(Settings.from_flags(folder, **flags)).job


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "gpu"}, "knows no device 'gpu'"),
        ({"device": "npu"}, "torch_npu"),
        ({"device": "xpu"}, "finds no xpu device"),
        pytest.param({"device": "xpu", "tp_size": 2}, "finds no xpu", marks=pytest.mark.sweep),  # asks in a process
        ({"device": "meta"}, "finds no meta device"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cuda", "kernels": "cpu"}, "--kernels cpu does not run on cuda"),
        ({"device": "mps", "kernels": "triton"}, "--kernels triton does not run on mps"),
        ({"device": "cuda", "transport": "shm"}, "--transport shm does not run on cuda"),
        ({"device": "cuda", "quantization": "int4"}, "--quantization int4 does not run on cuda"),
        ({"device": "cpu", "transport": "nccl"}, "use --device cuda"),
        ({"pad_steps": True, "transport": "shm"}, "gloo or local"),
    ],
)
def test_what_cannot_run_is_refused_by_name(flags, message, tiny):
    with pytest.raises(seamline.InputError, match=message):
        seamline.Engine(tiny("llama"), **flags)


def test_auto_takes_the_gpus_if_each_rank_gets_one(gpus, tiny, caplog):
    gpus += [80 * GB] * 2
    settings = job_of(tiny("llama"), tp_size=2).settings
    assert (settings.device, settings.kernels, settings.pad_steps) == ("cuda", "triton", True)
    assert job_of(tiny("llama"), tp_size=3, transport="local").settings.device == "cuda"
    settings = job_of(tiny("llama"), tp_size=3).settings
    assert (settings.device, settings.kernels, settings.pad_steps) == ("cpu", "cpu", False)
    assert "3 ranks need a cuda device each, and this host has 2" in caplog.text


def test_exact_mode_is_refused_on_the_reference_kernels_of_another_device(gpus, tiny):
    gpus.append(80 * GB)
    with pytest.raises(seamline.InputError, match="--exact on xpu needs the Triton kernels"):
        job_of(tiny("llama"), device="xpu", exact=True)


def test_the_fullest_gpu_sizes_the_cache(gpus, tiny):
    def pages(*free):
        gpus[:] = free
        return job_of(tiny("llama"), tp_size=2, max_running_requests=10**6).sizes.pages

    assert pages(2 * GB, 3 * GB) == pages(2 * GB, 2 * GB) < pages(3 * GB, 3 * GB)
    with pytest.raises(seamline.InputError, match="on one cuda device"):
        pages(80 * GB, GB)


def test_an_engine_needs_only_what_a_bare_gpu_machine_has_and_auto_asks_no_torch(tiny):
    script = f"""{WITHOUT_THEM}
import seamline
from seamline.engine import devices, settings
devices.NVIDIA_DRIVERS = ()
assert devices.place(settings.Settings(""))[0].device == "cpu" and "torch" not in sys.modules
flags = dict(tp_size=2, transport="local", pad_steps=True, kernels="reference")
with seamline.Engine({str(tiny("llama"))!r}, **flags) as engine:
    print(len(engine.generate(None, dict(max_new_tokens=3, ignore_eos=True), [5, 6])["output_ids"]))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout == "3\n", result.stderr
