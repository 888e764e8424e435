"""Writes checkpoints with auto-round, and unpacks them by running its own layers on an identity matrix."""

import json

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from transformers import AutoModelForCausalLM, AutoRoundConfig

from tests.system.real.writers.common import calibration, modules_in, write_cases

WIDTHS = {
    "q_proj": {"bits": 2, "group_size": 32},
    "k_proj": {"bits": 3},
    "o_proj": {"bits": 16},
    "up_proj": {"bits": 8},
}
CASES = {
    "smollm2-own-symmetric": ("auto_round", {"group_size": 64, "layer_config": WIDTHS}),
    "smollm2-own-asymmetric": ("auto_round", {"bits": 3, "group_size": 64, "sym": False}),
    "smollm2-gptq": ("auto_gptq", {"group_size": 64, "layer_config": WIDTHS}),
    "smollm2-awq": ("auto_awq", {"group_size": 64, "sym": False}),
    "smollm2-mxfp4": ("auto_round", {"scheme": "MXFP4"}),
    "smollm2-nvfp4": ("auto_round", {"scheme": "NVFP4"}),
    "granite-gptq": ("auto_round", {}),
}


def write(source, folder, case):
    format, options = case
    ids = calibration(source)
    data = {"dataset": list(ids[:, None]), "nsamples": len(ids), "seqlen": ids.shape[1], "batch_size": 1}
    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **data, **options)
    rounder.quantize()
    rounder.save_quantized(str(folder), format=format)


@torch.no_grad()
def dequantize(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if config["quant_method"] == "awq":  # for which it has no layer on a CPU
        for name, tensors in modules_in(folder).items():
            if "qweight" in tensors:
                yield name, dequantize_gemm(**tensors, bits=4, group_size=config["group_size"]).T
        return
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, quantization_config=AutoRoundConfig(backend="torch")
    )
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            yield name, module(torch.eye(module.infeatures)).T.half()
        elif hasattr(module, "weight_packed"):
            yield name, module.dequant_weight_online()


if __name__ == "__main__":
    write_cases("auto-round", CASES, write, dequantize)
