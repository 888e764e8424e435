"""FP8 copies of the tiny checkpoints, each with a twin that holds the dequantised weights for transformers."""

import json
import re
import shutil
import zlib
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

# As in published checkpoints, all but the vocabulary, routers, convolutions and a few small tables.
PROJECTIONS = r"layers\.\d+\..*(_proj\w*|\.w[123qk]\w*|query_key_value|dense|put_linear)(\.weight)?$"


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


@dataclass(frozen=True)
class Scheme:
    config: dict
    tile: tuple[int | None, int | None]  # None is the whole side
    suffix: str = "_scale_inv"
    dtype: torch.dtype = torch.float32
    squeezed: bool = False
    static: bool = False  # activations have scales too


def blocks(*tile):
    return Scheme({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": tile}, tile)


SCHEMES = {
    "blocks of 128": blocks(128, 128),
    "blocks of 32": blocks(32, 32),
    "odd blocks": blocks(20, 24),
    "tensor": Scheme(
        {"quant_method": "fp8", "activation_scheme": "static"}, (None, None), "_scale", squeezed=True, static=True
    ),
    "channel": Scheme(compressed(strategy="channel"), (1, None), "_scale", torch.bfloat16),
    "compressed blocks": Scheme(compressed(strategy="block", block_structure=[16, 32]), (16, 32), "_scale"),
    "modelopt": Scheme({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, None), "_scale", squeezed=True, static=True),
    "mxfp8": Scheme({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), dtype=torch.uint8),
    "compressed mxfp8": Scheme(compressed(strategy="group", group_size=32), (1, 32), "_scale", torch.float8_e8m0fnu),
}


def quantized(source, root, scheme, only=PROJECTIONS):
    """The folders of the FP8 checkpoint and of its twin."""
    coded, plain = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name, weights in plain.items():
        if weights.ndim < 2 or not re.search(only, name):
            continue
        # Qwen3-VL's stacks have inputs first.
        flipped = weights.ndim == 3 and "vl_moe" in source.name
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # whatever else the file holds
        coded[name], scales, plain[name] = _quantized(
            weights.float(), scheme.tile[:: -1 if flipped else 1], scheme.dtype, generator
        )
        coded[name + scheme.suffix] = scales.squeeze((-2, -1)) if scheme.squeezed else scales
        if scheme.static:
            coded[f"{name.removesuffix('.weight')}.input_scale"] = torch.tensor(0.1)
    config = json.loads((source / "config.json").read_text())
    return (
        saved(source, root / "fp8" / source.name, coded, config | {"quantization_config": scheme.config}),
        saved(source, root / "twin" / source.name, plain, config),
    )


def saved(source, folder, tensors, config):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _quantized(weights, tile, dtype, generator):
    """Scales differ up to sixteenfold, so that a neighbour's would show, and some codes are subnormal."""
    shape = weights.shape[-2:]
    sides = [side or size for side, size in zip(tile, shape, strict=True)]
    grid = (*weights.shape[:-2], *(-(-size // side) for size, side in zip(shape, sides, strict=True)))
    scales = weights.abs().max() / 220 * 16 ** torch.rand(grid, generator=generator)
    if dtype.itemsize == 1:
        exponents = scales.log2().ceil()
        stored, scales = (exponents + 127).byte().view(dtype), exponents.exp2()
    else:
        stored = scales.to(dtype)
        scales = stored.float()
    each = scales.repeat_interleave(sides[0], -2).repeat_interleave(sides[1], -1)[..., : shape[0], : shape[1]]
    codes = (weights / each).to(torch.float8_e4m3fn)
    return codes, stored, codes.float() * each
