"""K2 Horizon."""

from seamline.checkpoint.gguf.architectures.attention import read_attention
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import wrong_shape

_MAX_VALUE_EXPERTS = 1024


@architecture("k2-horizon", "K2HorizonForCausalLM")
def k2_horizon(model: Translation) -> None:
    keys = model.keys
    read_attention(model)
    read_experts(model, gating=SIGMOID)
    model.copy(rope_head_dim="rope.dimension_count", mova_num_experts_per_tok="attention.value_expert_used_count")
    num_value_experts = keys.size("attention.value_expert_count", default=0, minimum=0, maximum=_MAX_VALUE_EXPERTS)
    has_value_experts = model.layers_with("attn_v_exps.weight")
    model.set(
        layernorm_num_groups=keys.size("attention.group_norm_groups", default=1, minimum=0) or 1,
        attention_gate_func="softplus" if model.has("attn_gate.weight") else None,
        mova_num_experts=num_value_experts,
        num_dense_layers=has_value_experts.count(False),
    )

    model.layer_names |= {"attn_gate": "self_attn.gate_proj", "attn_v_gate": "self_attn.v_router"}
    model.layer_names |= {f"attn_v.{expert}": f"self_attn.v_experts.{expert}" for expert in range(num_value_experts)}
    for layer in model.layers.values():
        stack = layer.pop("attn_v_exps.weight", None)
        if stack is None:
            continue
        if len(stack.shape) != 3 or stack.shape[0] != num_value_experts:
            raise wrong_shape(stack)
        layer |= {f"attn_v.{expert}.weight": stack.entry(expert) for expert in range(num_value_experts)}
