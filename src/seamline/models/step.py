"""Step-3.5, whose heads, window, rope and SwiGLU limits differ by layer; and Step3-VL, with its latent queries."""

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, LowRank, OutputGate
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, expert_sizes, ffn, ffn_with_limits
from seamline.models.layers import gqa, layer_kind, pre_norm, rms_norm, window_of
from seamline.models.registry import family


@family("Step3p5ForCausalLM")
def step3p5(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, head_dim=128, first_k_dense_replace=3, max_position_embeddings=128000)
    c = c.with_defaults(num_key_value_heads=8, **expert_sizes(288, 1280), shared_expert_intermediate_size=1280)
    c.require("yarn_only_types", ["full_attention"])
    norm, window, other = rms_norm(c, eps=1e-5, offset=1.0), window_of(c), c.section("attention_other_setting")
    scale = c.size("query_pre_attn_scalar", "head_dim") ** -0.5

    def attention(own: Config, kind: str, at: Weights) -> Block:
        own = own.with_defaults(partial_rotary_factor=own.number("partial_rotary_factors", default=1.0))
        if slides := kind == "sliding_attention":
            heads = other.size(
                "num_attention_heads", default=c.size("num_sliding_attention_heads", "num_attention_heads")
            )
            shared = {key: other.size(key, default=c.size(key)) for key in ("num_key_value_heads", "head_dim")}
            own = own.replace(num_attention_heads=heads, rope_scaling=None, **shared)
        gated = c.flag("use_head_wise_attn_gate", default=True)
        gate = OutputGate(Direct(at / "self_attn.g_proj"), per_head=True) if gated else None
        return gqa(own.for_rope_of(kind), at, scale=scale, qk_norm=norm, gate=gate, window=window if slides else None)

    def layer(i: int, at: Weights) -> list[Stage]:
        mixer = attention(c.of_layer(i), layer_kind(c, i, "full_attention", "sliding_attention"), at)
        return pre_norm(at, norm, mixer, *ffn_with_limits(c, i, at / "mlp"))

    renames = [(r"\.transformer\.", "."), (r"\.shared_head\.output\.", ".shared_head.head.")]
    draft = next_n(c, norm, lambda at: layer(c.stored_layers, at), renames=renames, own_head=True, normed=False)
    return Decoder(c, layer, norm, next_n=draft)


@family("Step3VLForConditionalGeneration")
def step3_vl(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=1, head_dim=256, rope_theta=5e5, first_k_dense_replace=1)
    norm, latent = rms_norm(c, eps=1e-5), c.size("share_q_dim", default=0, least=0) or c.size("head_dim")

    def layer(i: int, at: Weights) -> list[Stage]:
        queries = LowRank(at / "self_attn.q_proj", at / "self_attn.wq", latent, norm(at / "self_attn.inter_norm"))
        return pre_norm(at, norm, gqa(c, at, queries=queries), *ffn(c, i, at / "mlp"))

    return Decoder(c, layer, norm)
