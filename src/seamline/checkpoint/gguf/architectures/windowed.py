"""Laguna and Step-3.5, whose sliding layers have other heads and another rope than their full layers."""

from seamline.checkpoint.gguf.architectures.attention import (
    head_width,
    read_rope_by_layer_type,
    read_windows,
    split_qkv,
)
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts, read_swiglu_limits
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import less_one

_LAGUNA_PERIOD = 4


@architecture("laguna", "LagunaForCausalLM")
def laguna(model: Translation) -> None:
    """The file does not say which layers slide. As in llama.cpp, all do but the first of every four."""
    keys = model.keys
    read_windows(model, model.num_blocks, [index % _LAGUNA_PERIOD > 0 for index in range(model.num_blocks)])
    heads = keys.sizes_per_layer("attention.head_count", model.num_blocks)
    width = head_width(model, heads[0])
    is_per_head = model.shape_of("attn_gate.weight")[0] == heads[0]
    model.set(
        num_attention_heads=heads[0],
        num_attention_heads_per_layer=heads,
        num_key_value_heads=keys.size("attention.head_count_kv"),
        head_dim=width,
        gating="per-head" if is_per_head else "per-element",
    )
    full, sliding = read_rope_by_layer_type(model)
    full["rotary_dim"] = keys.size("rope.dimension_count", default=width)
    sliding["rotary_dim"] = keys.size("rope.dimension_count_swa", default=full["rotary_dim"])
    if keys.has("rope.scaling.yarn_attn_factor"):  # Laguna's configs have only this one of its two meanings
        full["attention_factor"] = keys.number("rope.scaling.yarn_attn_factor")
    read_experts(model, gating=SIGMOID)


@architecture("step35", "Step3p5ForCausalLM")
def step3p5(model: Translation) -> None:
    """Rope turns half of each head in a full layer, and all of it in a sliding one."""
    keys = model.keys
    slides = read_windows(model, model.num_blocks)
    heads, sliding_heads = keys.by_layer_type("attention.head_count", slides)
    kv_heads, sliding_kv_heads = keys.by_layer_type("attention.head_count_kv", slides)
    width = head_width(model, heads)
    model.set(
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width,
        attention_other_setting={"num_attention_heads": sliding_heads, "num_key_value_heads": sliding_kv_heads},
        use_head_wise_attn_gate=model.has("attn_gate.weight"),
    )
    for index, layer in model.layers.items():
        split_qkv(model, layer, *((sliding_heads, sliding_kv_heads) if slides[index] else (heads, kv_heads)), width)

    full, _ = read_rope_by_layer_type(model)
    full["rotary_dim"] = width // 2
    if "factors" in full:
        full["factors"] = full["factors"][: width // 4]  # the converter pads them to a whole head
    read_experts(model, gating=SIGMOID)
    read_swiglu_limits(model)
    model.undo(r".*norm\.weight", less_one)
