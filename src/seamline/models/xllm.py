"""XLLM and K2 Horizon: grouped RMS norms, and optionally gated attention whose values come from routed experts."""

import math
from dataclasses import replace

from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.norm import GroupedNorm
from seamline.blocks.projections import Direct, OutputGate, Projection, Routed
from seamline.blocks.rope import Rope
from seamline.blocks.rules import ReadRule
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.experts import ffn, router_of
from seamline.models.layers import gqa, pre_norm, rms_norm
from seamline.models.registry import family

ALIASES = {
    "num_shared_experts": "n_shared_experts",
    "router_scaling_factor": "routed_scaling_factor",
    "router_score_func": "scoring_func",
    "moe_gate_bias": "use_routing_bias",
}

NAME_MAP = WeightNameMap([(r"\.mlp\.gate\.bias$", ".mlp.gate.e_score_correction_bias")])


@family("XllmForCausalLM", "K2HorizonForCausalLM", aliases=ALIASES)
def xllm(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=8192, norm_topk_prob=True)
    num_value_experts = config.size("num_values", "mova_num_experts", default=0, minimum=0)
    mlp_only_layers = config.sizes("mlp_only_layers", default=())
    num_dense_layers = config.size("num_dense_layers", default=len(mlp_only_layers), minimum=0)
    is_zero_centered = num_value_experts > 0 and config.architecture == "XllmForCausalLM"
    ungrouped_norm = rms_norm(config, offset=1.0 if is_zero_centered else 0.0)
    rope = _rope(config)

    is_gated = config.flag("apply_attn_gate", default=config.has("attention_gate_func"))
    gate_key = "attention_gate_func" if config.has("attention_gate_func") else "attn_gate_func"
    gate_function = config.choice(gate_key, ("silu", "softplus"), default="silu")
    # Its softplus is log2(1 + 2^x), which is the usual one of x ln 2, divided by ln 2.
    gate_scale = math.log(2) if is_gated and gate_function == "softplus" else 1.0
    if is_gated or num_value_experts:
        config.require("attention_bias", False)

    def norm(at: WeightPath) -> ReadRule:
        return GroupedNorm(ungrouped_norm(at), config.size("layernorm_num_groups", default=1))

    def routed_values(at: WeightPath) -> Projection:
        top_k = config.size("num_values_per_tok", "mova_num_experts_per_tok")
        routing = config.replace(
            n_routed_experts=num_value_experts, num_experts_per_tok=top_k, norm_topk_prob=top_k > 1
        )
        return Routed(at / "v_experts", router_of(routing, at / "v_router", bias_name="bias"))

    def layer(i: int, at: WeightPath) -> list[Stage]:
        gate = OutputGate(Direct(at / "self_attn.gate_proj", scale=gate_scale), gate_function) if is_gated else None
        values = routed_values(at / "self_attn") if num_value_experts and i >= num_dense_layers else None
        attention = gqa(config, at, rope=rope, gate=gate, values=values, output_scale=1 / gate_scale)
        return pre_norm(at, norm, attention, *ffn(config, i, at / "mlp"))

    return Decoder(config, layer, norm, name_map=NAME_MAP)


def _rope(config: Config) -> Rope:
    """A pair's columns lie half a head apart even where only some pairs turn, unlike in the usual partial rope."""
    head_width = Heads.read(config).width
    rotary_width = config.size("rope_head_dim", default=head_width)
    rope = Rope.of_heads(config.replace(rotary_dim=rotary_width), head_width)
    return replace(rope, resting=(head_width - rope.width) // 2)
