"""XLLM and K2 Horizon: grouped RMS norms, and optionally gated attention whose values come from routed experts."""

import math
from dataclasses import replace

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.norm import GroupedNorm
from seamline.blocks.projections import Direct, OutputGate, Projection, Routed
from seamline.blocks.rope import Rope
from seamline.blocks.rules import Read
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.experts import ffn, router_of
from seamline.models.layers import gqa, pre_norm, rms_norm
from seamline.models.registry import family

SPELLING = WeightNameMap([(r"\.mlp\.gate\.bias$", ".mlp.gate.e_score_correction_bias")])


@family("XllmForCausalLM", "K2HorizonForCausalLM")
def xllm(c: Config) -> Decoder:
    c = c.with_defaults(norm_topk_prob=True, max_position_embeddings=8192)
    value_experts = c.size("num_values", "mova_num_experts", default=0, least=0)
    dense_layers = c.size("num_dense_layers", default=len(c.sizes("mlp_only_layers", default=())), least=0)
    heads, plain = Heads.read(c), rms_norm(c, offset=value_experts > 0 and c.architecture == "XllmForCausalLM")

    # A pair's columns lie half a head apart even where only some pairs turn, unlike in the usual partial rope.
    rope = Rope.of_heads(c.replace(rotary_dim=c.size("rope_head_dim", default=heads.width)), heads.width)
    rope = replace(rope, resting=(heads.width - rope.width) // 2)

    key = "attention_gate_func" if c.has("attention_gate_func") else "attn_gate_func"
    gated = c.flag("apply_attn_gate", default=c.has("attention_gate_func"))
    function = c.choice(key, ("silu", "softplus"), default="silu")
    unit = math.log(2) if gated and function == "softplus" else 1.0  # its softplus is log2(1 + 2^x)
    if gated or value_experts:
        c.require("attention_bias", False)

    def norm(at: Weights) -> Read:
        return GroupedNorm(plain(at), c.size("layernorm_num_groups", default=1))

    def values(at: Weights) -> Projection:
        k = c.size("num_values_per_tok", "mova_num_experts_per_tok")
        own = c.replace(n_routed_experts=value_experts, num_experts_per_tok=k, norm_topk_prob=k > 1)
        return Routed(at / "v_experts", router_of(own, at / "v_router", bias="bias"))

    def layer(i: int, at: Weights) -> list[Stage]:
        gate = OutputGate(Direct(at / "self_attn.gate_proj", scale=unit), function) if gated else None
        mixed = values(at / "self_attn") if value_experts and i >= dense_layers else None
        attention = gqa(c, at, rope=rope, gate=gate, values=mixed, output_scale=1 / unit)
        return pre_norm(at, norm, attention, *ffn(c, i, at / "mlp"))

    return Decoder(c, layer, norm, name_map=SPELLING)
