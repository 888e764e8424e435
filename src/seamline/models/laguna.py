"""Laguna: head count, window and rope differ by layer, a softplus gates each head, and router logits are capped."""

from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.experts import SIGMOID_ROUTING, ffn
from seamline.models.layers import FULL, SLIDING, gqa, layer_type, pre_norm, rms_norm, window_of
from seamline.models.registry import family

ALIASES = {"moe_routed_scaling_factor": "routed_scaling_factor", "moe_router_score_func": "scoring_func"}

NAME_MAP = WeightNameMap(
    [
        (r"\.mlp\.shared_expert\.", ".mlp.shared_experts."),
        (r"\.mlp\.experts\.e_score_correction_bias$", ".mlp.gate.e_score_correction_bias"),
    ]
)

DEFAULT_ROPE = {
    FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
}


@family("LagunaForCausalLM", aliases=ALIASES)
def laguna(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        sliding_window=512,
        rope_parameters=None if config.has("rope_theta") else DEFAULT_ROPE,
        first_k_dense_replace=1,
        n_routed_experts=256,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        **SIGMOID_ROUTING,
    )
    config.require("gating", True, "per-head", "per-element")
    gates_each_element = config.is_text("gating") and config.text("gating") == "per-element"
    norm = rms_norm(config)
    window = window_of(config)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        attention_type = layer_type(config, i, (FULL, SLIDING), default=FULL)
        listed = config.of_layer(i, "num_attention_heads_per_layer")
        num_heads = listed.size("num_attention_heads_per_layer", "num_attention_heads")
        attention = gqa(
            config.for_rope_of(attention_type).replace(num_attention_heads=num_heads),
            at,
            qk_norm=norm,
            gate=OutputGate(Direct(at / "self_attn.g_proj"), "softplus", per_head=not gates_each_element),
            window=window if attention_type == SLIDING else None,
        )
        return pre_norm(at, norm, attention, *ffn(config, i, at / "mlp"))

    return Decoder(config, layer, norm, name_map=NAME_MAP)
