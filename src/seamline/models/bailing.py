"""Bailing (Ling) and Sarvam's MoE. V2 has grouped-query attention; V2.5 and V3 have mostly linear layers, and MLA."""

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.lightning import Lightning
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Fused, WeightNameMap
from seamline.models.delta_nets import KDA_CONVOLUTIONS, kda
from seamline.models.drafts import next_n
from seamline.models.experts import V3_ROUTING, dense, expert_sizes, ffn, ffn_with_limits, is_sparse, sparse
from seamline.models.layers import gqa, layer_is, mla, pre_norm, rms_norm
from seamline.models.registry import family

RENAMES = [(r"\.dense\.", ".o_proj."), (r"\.query_layernorm\.", ".q_norm."), (r"\.key_layernorm\.", ".k_norm.")]


@family("BailingMoeV2ForCausalLM", "BailingMoeForCausalLM", "BailingMoEForCausalLM")
def bailing_v2(c: Config) -> Decoder:
    c = c.with_defaults(topk_method="noaux_tc", use_routing_bias=False)
    norm, heads = rms_norm(c), Heads.read(c)
    qk_norm, bias = norm if c.flag("use_qk_norm", default=False) else None, c.flag("use_bias", default=False)
    options = {"qk_norm": qk_norm, "qkv_bias": bias or c.flag("attention_bias", default=False), "output_bias": bias}
    fused = Fused("query_key_value", {"q_proj": heads.count, "k_proj": heads.groups, "v_proj": heads.groups})

    def layer(i: int, at: Weights) -> list[Stage]:
        return pre_norm(at, norm, gqa(c, at, **options), *ffn(c, i, at / "mlp"))

    name_map = WeightNameMap(RENAMES, [fused])
    draft = next_n(c, norm, lambda at: pre_norm(at, norm, gqa(c, at, **options), *sparse(c, at / "mlp")))
    return Decoder(c, layer, norm, name_map=name_map, next_n=draft)


@family("SarvamMoEForCausalLM")
def sarvam_moe(c: Config) -> Decoder:
    c = c.with_defaults(**V3_ROUTING, **expert_sizes(128, 1024), use_routing_bias=True, first_k_dense_replace=1)
    return bailing_v2(c.with_defaults(rope_theta=8e6, head_dim=64, num_key_value_heads=4, use_qk_norm=True))


@family("BailingMoeV2_5ForCausalLM")
def bailing_linear(c: Config) -> Decoder:
    c = c.with_defaults(topk_method="noaux_tc", use_routing_bias=False, norm_topk_prob=True, n_shared_experts=1)
    c = c.with_defaults(head_dim=128, rope_theta=6e5, first_k_dense_replace=1, n_group=8, topk_group=4)
    for key, implemented in (
        ("use_qk_norm", True),
        ("linear_rope", True),
        ("linear_silu", False),
        ("use_linear_silu", False),
    ):
        c.require(key, implemented)
    c.require("attention_bias", False)
    norm, count, width = rms_norm(c), c.size("num_attention_heads"), c.size("head_dim")
    rope, groups = Rope.of_heads(c, width), c.size("group_norm_size", default=1)

    def attention(at: Weights) -> Block:
        return mla(c, at, norm=lambda at, _: norm(at))

    def layer(i: int, at: Weights) -> list[Stage]:
        depth = i / max(c.stored_layers - 1, 1)  # deeper layers forget more slowly
        limits = 1 - depth + 1e-5 if c.flag("lightning_layerwise_decay", default=True) else 1.0
        mixer = (
            Lightning(at / "self_attn", c.size("hidden_size"), Heads(count, count, width), rope, norm, groups, limits)
            if _is_linear(c.with_defaults(layer_group_size=1), i)
            else attention(at)
        )
        return pre_norm(at, norm, mixer, *ffn(c, i, at / "mlp"))

    name_map = WeightNameMap(RENAMES, [Fused("query_key_value", {"q_proj": 1, "k_proj": 1, "v_proj": 1})])
    draft = next_n(c, norm, lambda at: pre_norm(at, norm, attention(at), *sparse(c, at / "mlp")))
    return Decoder(c, layer, norm, name_map=name_map, next_n=draft)


@family("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
def bailing_v3(c: Config) -> Decoder:
    c = c.with_defaults(**V3_ROUTING, **expert_sizes(512, 768), n_group=8, topk_group=4)
    c = c.with_defaults(rope_theta=6e6, first_k_dense_replace=2, layer_group_size=6)
    c = c.with_defaults(linear_num_heads=c.size("num_attention_heads"), linear_head_dim=c.size("head_dim", default=128))
    norm, full_rank = rms_norm(c), ("f", "g") if c.flag("no_kda_lora", default=True) else ()
    floor = c.number("kda_lower_bound", default=-5.0) if c.flag("kda_safe_gate", default=True) else None
    gating = c.choice("gated_attention_proj_granularity_type", ("head_wise", "element_wise"), default="head_wise")

    def attention(at: Weights) -> Block:
        return mla(c, at, gate=OutputGate(Direct(at / "self_attn.g_proj"), per_head=gating == "head_wise"))

    def layer(i: int, at: Weights) -> list[Stage]:
        mixer = kda(c, at, norm, floor, full_rank) if _is_linear(c, i) else attention(at)
        terms = ffn_with_limits(c, i, at / "mlp") if is_sparse(c, i) else [dense(c, at / "mlp")]  # which never clips
        return pre_norm(at, norm, mixer, *terms)

    name_map = WeightNameMap(RENAMES, [KDA_CONVOLUTIONS])
    draft = next_n(c, norm, lambda at: pre_norm(at, norm, attention(at), *sparse(c, at / "mlp")))
    return Decoder(c, layer, norm, name_map=name_map, next_n=draft)


def _is_linear(c: Config, i: int) -> bool:
    """The last layer of each group is not."""
    size = c.of_layer(i).size("layer_group_size", least=int(not c.is_list("layer_group_size")))
    linear = size == 1 if c.is_list("layer_group_size") else (i + 1) % size > 0
    return layer_is(c, i, "linear_attention", unlisted=linear)
