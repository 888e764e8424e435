"""Attention and rope, as most architectures have them."""

from typing import Any

import numpy as np

from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import rope_halves, wrong_shape
from seamline.checkpoint.section import MAX_SMALL

_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "attn_factor": "rope.scaling.attn_factor",
}


def read_attention(model: Translation, *, permuted: bool = False) -> None:
    """Grouped-query attention that is alike in all layers, with its rope."""
    keys = model.keys
    num_heads = keys.size("attention.head_count")
    num_kv_heads = keys.size("attention.head_count_kv", default=num_heads)
    width = head_width(model, num_heads)
    model.set(num_attention_heads=num_heads, num_key_value_heads=num_kv_heads, head_dim=width)
    for layer in model.layers.values():
        model.split(
            layer, "attn_qkv", attn_q=num_heads * width, attn_k=num_kv_heads * width, attn_v=num_kv_heads * width
        )
    if permuted:
        model.undo(r"attn_q\.", lambda weight: rope_halves(weight, num_heads, width))
        model.undo(r"attn_k\.", lambda weight: rope_halves(weight, num_kv_heads, width))
    model.set(attention_bias=model.has("attn_q.bias"))
    read_rope(model)
    if keys.size("rope.dimension_count", default=width, minimum=0) != width:
        model.copy(rotary_dim="rope.dimension_count")


def head_width(model: Translation, num_heads: int) -> int:
    default = max(1, model.config["hidden_size"] // num_heads)
    width = model.keys.size("attention.key_length", default=default, maximum=MAX_SMALL)
    model.keys.require("attention.value_length", width)
    return width


def read_rope(model: Translation) -> None:
    """All but its width."""
    model.set(rope_theta=model.keys.number("rope.freq_base", default=10000.0), rope_scaling=rope_scaling(model))


def rope_scaling(model: Translation) -> dict[str, Any]:
    """As transformers' `rope_scaling` has it."""
    keys = model.keys
    keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    rope_type = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), default="linear")
    factor = keys.number("rope.scaling.factor", "rope.scale_linear", default=0.0)  # 0 stands for none
    if rope_type == "yarn":
        return {"rope_type": "yarn", "factor": factor or 1.0} | _yarn(model)
    keys.require("rope.scaling.attn_factor", 1)
    if rope_type == "linear" and factor not in (0, 1):
        return {"rope_type": "linear", "factor": factor}
    return _factor_per_pair(model)


def _yarn(model: Translation) -> dict[str, Any]:
    keys = model.keys
    scaling = {name: keys.unchecked(key) for name, key in _YARN_KEYS.items() if keys.has(key)}
    if keys.has("rope.scaling.yarn_attn_factor"):
        # The converter writes one key for two. `attention_factor` replaces YaRN's own scale, which is above 1, and
        # `attn_factor` multiplies that scale, to weaken it.
        value = keys.number("rope.scaling.yarn_attn_factor")
        scaling["attention_factor" if value > 1 else "attn_factor"] = value
    if keys.has("rope.scaling.yarn_log_multiplier"):
        mscale = round(10 * keys.number("rope.scaling.yarn_log_multiplier"), 6)
        scaling |= {"mscale": mscale, "mscale_all_dim": mscale}  # the file has only the second
    return scaling


def _factor_per_pair(model: Translation) -> dict[str, Any]:
    """The converter works Llama 3's scaling out into a tensor. A header alone lacks its values, but needs none."""
    factors = model.outside.pop("rope_freqs.weight", None)
    if factors is None or not model.has_values:
        return {"rope_type": "default"}
    stored = factors.parts[0]
    if stored.dtype != "float32" or len(stored.shape) != 1 or stored.shape[0] > MAX_SMALL:
        raise wrong_shape(factors)
    data = bytearray(stored.size_bytes)
    stored.file.read_into(memoryview(data), stored.offset_bytes)
    return {"rope_type": "per_pair", "factors": np.frombuffer(data, "<f4").tolist()}
