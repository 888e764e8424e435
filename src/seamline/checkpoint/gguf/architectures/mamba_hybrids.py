"""Falcon-H1 and Nemotron-H, which have Mamba-2 beside attention."""

import re

from seamline.checkpoint.gguf.architectures.attention import ignore_rope, read_attention, read_heads
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_dense, read_experts
from seamline.checkpoint.gguf.architectures.recurrences import read_mamba
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Group, Translation

# Each kind of Nemotron's layers, by a tensor that only it has.
_NEMOTRON_LAYERS = {"ssm_a": "mamba", "attn_output.weight": "attention", "ffn_gate_inp.weight": "moe"}


@architecture("falcon-h1", "FalconH1ForCausalLM")
def falcon_h1(model: Translation) -> None:
    """The converter has multiplied the weights by all of the family's multipliers, which are therefore 1."""
    read_attention(model)
    read_dense(model)
    sizes = read_mamba(model, "mamba")
    model.set(
        mamba_d_ssm=sizes.heads * sizes.head_width,
        mamba_n_heads=sizes.heads,
        mamba_d_state=sizes.state_size,
        mamba_rms_norm=model.has("ssm_norm.weight"),
        mamba_norm_before_gate=False,
        mlp_bias=model.has("ffn_up.bias"),
    )
    model.model_names["output_norm"] = "model.final_layernorm"
    model.layer_names |= {f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")}
    model.layer_names["ffn_norm"] = "pre_ff_layernorm.weight"  # it has no suffix in the file


@architecture("nemotron_h", "NemotronHForCausalLM")
@architecture("nemotron_h_moe", "NemotronHForCausalLM")
def nemotron_h(model: Translation) -> None:
    keys = model.keys
    kv_heads = keys.sizes_per_layer("attention.head_count_kv", model.num_blocks)  # 0 where a layer does not attend
    num_kv_heads = keys.uniform("attention.head_count_kv", [count for count in kv_heads if count] or [1])
    read_heads(model, num_kv_heads, permuted=True)
    ignore_rope(model)
    read_experts(model, gating=SIGMOID)
    sizes = read_mamba(model, "mixer")
    model.copy(moe_latent_size="moe_latent_size")
    model.set(
        rms_norm_eps=keys.number("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
        mamba_num_heads=sizes.heads,
        mamba_head_dim=sizes.head_width,
        ssm_state_size=sizes.state_size,
        layer_types=[_nemotron_layer_type(model.layers[index]) for index in range(model.num_layers)],
    )

    # A layer has one norm and one mixer.
    names = {theirs: re.sub(r"^(self_attn|mlp)\.", "mixer.", ours) for theirs, ours in model.layer_names.items()}
    names |= {"attn_norm": "norm", "post_attention_norm": "norm"}
    model.layer_names = names | {"ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj"}
    # The converter makes one block of the draft's two layers.
    model.draft_path = "mtp.layers"
    if model.num_blocks > model.num_layers:
        second_layer = model.layers[model.num_blocks] = {}
        model.move(r"ffn_|exp_|post_attention_", model.layers[model.num_blocks - 1], second_layer)


def _nemotron_layer_type(layer: Group) -> str:
    return next((kind for name, kind in _NEMOTRON_LAYERS.items() if name in layer), "mlp")
