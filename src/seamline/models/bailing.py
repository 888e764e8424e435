"""Bailing (Ling). V2 has grouped-query attention. V2.5 and V3 have linear layers, and MLA at the end of each group."""

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.lightning import Lightning
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Fused, WeightNameMap
from seamline.models.delta_nets import KDA_CONVOLUTIONS, KDA_RENAMES, kda
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, dense, ffn, ffn_with_limits, is_moe_layer, moe_ffn
from seamline.models.layers import FULL, LINEAR, gqa, layer_type, mla, pre_norm, rms_norm
from seamline.models.registry import family

ALIASES = {
    "use_qkv_bias": "attention_bias",
    "use_mla_nope": "mla_use_nope",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
    "score_function": "scoring_func",
    "moe_router_enable_expert_bias": "use_routing_bias",
    "expert_swiglu_limit_list": "swiglu_limits",
    "share_expert_swiglu_limit_list": "swiglu_limits_shared",
}

RENAMES = [
    (r"^model\.word_embeddings\.", "model.embed_tokens."),
    (r"\.attention\.", ".self_attn."),
    (r"\.dense\.", ".o_proj."),
    (r"\.query_layernorm\.", ".q_norm."),
    (r"\.key_layernorm\.", ".k_norm."),
    (r"\.mlp\.(gate\.)?(expert|e_score_correction)_bias$", ".mlp.gate.e_score_correction_bias"),
]


@family("BailingMoeV2ForCausalLM", "BailingMoeForCausalLM", "BailingMoEForCausalLM", aliases=ALIASES)
def bailing_v2(config: Config) -> Decoder:
    config = config.with_defaults(topk_method="noaux_tc", use_routing_bias=False)
    norm = rms_norm(config)
    heads = Heads.read(config)
    qk_norm = norm if config.flag("use_qk_norm", default=False) else None
    output_bias = config.flag("use_bias", default=False)
    qkv_bias = output_bias or config.flag("attention_bias", default=False)

    def attention(at: WeightPath) -> Block:
        return gqa(config, at, qk_norm=qk_norm, qkv_bias=qkv_bias, output_bias=output_bias)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *ffn(config, i, at / "mlp"))

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *moe_ffn(config, at / "mlp"))

    qkv = Fused("query_key_value", {"q_proj": heads.count, "k_proj": heads.groups, "v_proj": heads.groups})
    name_map = WeightNameMap(RENAMES, [qkv])
    return Decoder(config, layer, norm, name_map=name_map, next_n=next_n(config, norm, draft_layer))


@family("BailingMoeV2_5ForCausalLM", aliases=ALIASES)
def bailing_linear(config: Config) -> Decoder:
    """Its linear layers are Lightning Attention."""
    config = config.with_defaults(
        head_dim=128,
        rope_theta=6e5,
        layer_group_size=1,
        first_k_dense_replace=1,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        topk_method="noaux_tc",
        use_routing_bias=False,
        norm_topk_prob=True,
    )
    config.require("use_qk_norm", True)
    config.require("linear_rope", True)
    config.require("linear_silu", False)
    config.require("use_linear_silu", False)
    config.require("attention_bias", False)
    norm = rms_norm(config)
    num_heads = config.size("num_attention_heads")
    heads = Heads(num_heads, num_heads, config.size("head_dim"))
    rope = Rope.of_heads(config, heads.width)
    norm_groups = config.size("group_norm_size", default=1)
    decays_by_layer = config.flag("lightning_layerwise_decay", default=True)

    def lightning(i: int, at: WeightPath) -> Block:
        depth = i / max(config.stored_layers - 1, 1)
        slope_scale = 1 - depth + 1e-5 if decays_by_layer else 1.0  # deeper layers forget more slowly
        return Lightning(at / "self_attn", config.size("hidden_size"), heads, rope, norm, norm_groups, slope_scale)

    def attention(at: WeightPath) -> Block:
        return mla(config, at, norm=lambda at, width: norm(at))

    def layer(i: int, at: WeightPath) -> list[Stage]:
        mixer = lightning(i, at) if _is_linear(config, i) else attention(at)
        return pre_norm(at, norm, mixer, *ffn(config, i, at / "mlp"))

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *moe_ffn(config, at / "mlp"))

    qkv = Fused("query_key_value", {"q_proj": 1, "k_proj": 1, "v_proj": 1})
    name_map = WeightNameMap(RENAMES, [qkv])
    return Decoder(config, layer, norm, name_map=name_map, next_n=next_n(config, norm, draft_layer))


@family("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM", aliases=ALIASES)
def bailing_v3(config: Config) -> Decoder:
    """Its linear layers are KDA, and its MLA has an output gate."""
    config = config.with_defaults(
        rope_theta=6e6,
        layer_group_size=6,
        linear_num_heads=config.size("num_attention_heads"),
        linear_head_dim=config.size("head_dim", default=128),
        first_k_dense_replace=2,
        n_routed_experts=512,
        moe_intermediate_size=768,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        **SIGMOID_ROUTING,
    )
    norm = rms_norm(config)
    full_rank = config.flag("no_kda_lora", default=True)
    has_safe_gate = config.flag("kda_safe_gate", default=True)
    lower_bound = config.number("kda_lower_bound", default=-5.0) if has_safe_gate else None
    gating = config.choice("gated_attention_proj_granularity_type", ("head_wise", "element_wise"), default="head_wise")

    def linear_attention(at: WeightPath) -> Block:
        return kda(config, at, norm, lower_bound, full_rank_forget_gate=full_rank, full_rank_output_gate=full_rank)

    def attention(at: WeightPath) -> Block:
        gate = OutputGate(Direct(at / "self_attn.g_proj"), per_head=gating == "head_wise")
        return mla(config, at, gate=gate)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        mixer = linear_attention(at) if _is_linear(config, i) else attention(at)
        if is_moe_layer(config, i):
            return pre_norm(at, norm, mixer, *ffn_with_limits(config, i, at / "mlp"))
        return pre_norm(at, norm, mixer, dense(config, at / "mlp"))  # a dense FFN never clamps

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *moe_ffn(config, at / "mlp"))

    name_map = WeightNameMap([*RENAMES, *KDA_RENAMES], [KDA_CONVOLUTIONS])
    return Decoder(config, layer, norm, name_map=name_map, next_n=next_n(config, norm, draft_layer))


def _is_linear(config: Config, i: int) -> bool:
    """All but the last layer of each group are. `layer_group_size` may also be a list, with 1 for a linear layer."""
    if config.is_list("layer_group_size"):
        is_linear = config.of_layer(i, "layer_group_size").size("layer_group_size", minimum=0) == 1
    else:
        is_linear = (i + 1) % config.size("layer_group_size") != 0
    return layer_type(config, i, (LINEAR, FULL), default=LINEAR if is_linear else FULL) == LINEAR
