"""Writes checkpoints with GPTQModel. Its own layers unpack GPTQ, and AutoAWQ's function unpacks AWQ."""

import json
import runpy
from importlib.metadata import distribution

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization.config import AWQConfig, GPTQConfig

from tests.system.real.writers.common import calibration, modules_in, write_cases

# Two asymmetric bits often have a zero point of 0, on which the first format wraps around.
WIDTHS = {
    r"+:.*\.(q|gate)_proj": {"bits": 2, "group_size": 16},
    r"+:.*\.k_proj": {"bits": 3, "group_size": 32},
    r"+:.*\.v_proj": {"bits": 8, "group_size": -1},
    r"+:.*\.up_proj": {"desc_act": True},
    r"-:.*\.down_proj": {},
}
CASES = {
    "smollm2-act-order": (GPTQConfig, {"desc_act": True}),
    "smollm2-widths": (GPTQConfig, {"sym": False, "desc_act": False, "act_group_aware": False, "dynamic": WIDTHS}),
    "untied-v2": (GPTQConfig, {"sym": False, "format": "gptq_v2", "lm_head": True}),
    "untied-awq": (AWQConfig, {"sym": False}),
}


def write(source, folder, case):
    config_class, options = case
    config = config_class(bits=4, group_size=64, device="cpu", offload_to_disk=False, pack_impl="original", **options)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration(source).tolist()]
    backend = BACKEND.GPTQ_TORCH if config_class is GPTQConfig else BACKEND.AWQ_TORCH
    model.quantize(samples, backend=backend)
    model.save(str(folder))


def dequantize(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if config["quant_method"] == "awq":
        # The package as a whole needs an older transformers.
        autoawq = runpy.run_path(str(distribution("autoawq").locate_file("awq/utils/packing_utils.py")))
        for name, tensors in modules_in(folder).items():
            if "qweight" in tensors:
                yield name, autoawq["dequantize_gemm"](**tensors, bits=4, group_size=config["group_size"]).T
        return
    model = GPTQModel.load(str(folder), backend=BACKEND.GPTQ_TORCH, device="cpu", dtype=torch.float16).model
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            yield name, module.dequantize_weight().T


if __name__ == "__main__":
    write_cases("gptqmodel", CASES, write, dequantize)
