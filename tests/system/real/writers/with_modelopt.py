"""Writes checkpoints with NVIDIA's ModelOpt, and unpacks them with its quantised tensors."""

import copy

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM

from tests.system.real.writers.common import calibration, modules_in, write_cases


def with_fp8_attention(config):
    config = copy.deepcopy(config)
    for quantizer in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        config["quant_cfg"].append({"quantizer_name": f"*self_attn*{quantizer}_quantizer", "cfg": fp8})
    return config


CASES = {
    "smollm2-nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "smollm2-mixed": with_fp8_attention(mtq.NVFP4_MLP_ONLY_CFG),
    "smollm2-mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "smollm2-fp8": mtq.FP8_DEFAULT_CFG,
    "smollm2-fp8-channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "smollm2-fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "smollm2-mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "granite-nvfp4": mtq.NVFP4_DEFAULT_CFG,
}


@torch.no_grad()
def write(source, folder, config):
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, config, lambda model: model.model(calibration(source)))
    export_hf_checkpoint(model, export_dir=folder)


def dequantize(folder):
    for module, tensors in modules_in(folder).items():
        if "weight_scale" in tensors:
            yield module, _dequantized(tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2"))


def _dequantized(codes, scale, global_scale):
    if codes.dtype == torch.uint8:
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        if global_scale is None:
            return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        tensor = NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim > 1:
        return tensor.dequantize(scale=scale.squeeze(), block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.view(-1, 1))


if __name__ == "__main__":
    write_cases("modelopt", CASES, write, dequantize)
