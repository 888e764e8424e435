"""GigaChat 3.5: gated delta nets and gated MLA, DeepSeek-V3's experts, and a gated norm on both sides of each stage."""

from dataclasses import replace

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.norm import GatedNorm
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import NormThenAdd, Read
from seamline.checkpoint.config import Config
from seamline.models.delta_nets import gated_delta_net, gated_delta_spelling
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, clipped, dense, ffn, sparse
from seamline.models.layers import layer_is, mla, rms_norm
from seamline.models.registry import family

NORM_BOTTLENECK = 16  # no config key holds it


@family("GigaChat35ForCausalLM")
def gigachat35(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, n_shared_experts=2, routed_scaling_factor=2.5, first_k_dense_replace=1)
    c = c.with_defaults(rope_theta=1e5, rms_norm_eps=1e-6)
    c.require("layernorm_type", "pre_post")
    c.require("output_gate_type", "sigmoid")
    c.require("linear_attn_o_norm_eps", c.number("rms_norm_eps"))
    hidden, activation = c.size("hidden_size"), clipped(c, "swiglu_limit")
    kind = c.choice("norm_type", ("ZeroCenteredGatedNorm", "GatedNorm"), default="ZeroCenteredGatedNorm")
    gating = ("gated_rmsnorm_sigmoid", "gated_rmsnorm_sigmoid_zero_centered")
    output_norm = rms_norm(c, offset=c.choice("linear_gating_type", gating, default=gating[0]) == gating[1])

    def norm(at: Weights, scale: float = 1.0) -> Read:
        plain = rms_norm(c, offset=kind == "ZeroCenteredGatedNorm")(at)
        return GatedNorm(
            replace(plain, scale=scale * c.number("layernorm_gating_weight", default=2.0)), NORM_BOTTLENECK
        )

    def mixer(i: int, at: Weights) -> Block:
        attends = i in c.sizes("full_attention_layers", default=())
        if layer_is(c, i, "linear_attention", unlisted=not attends):
            scale = c.number("linear_sigmoid_gate_scale", default=2.0)
            return gated_delta_net(c, at, lambda at: replace(output_norm(at), scale=scale), gate="sigmoid")
        return attention(at)

    def attention(at: Weights) -> Block:
        power = 0.5 if c.flag("use_mla_scaling_factor", default=True) else 0.0
        gate = OutputGate(Direct(at / "self_attn.gate_proj")) if c.flag("gated_attention", default=True) else None
        return mla(c, at, norm=lambda at, width: norm(at, (hidden / width) ** power), gate=gate)

    def stages(at: Weights, mixer: Block, *terms: Block) -> list[Stage]:
        after_mixer, after_ffn = (
            NormThenAdd(norm(at / f"post_{name}_layernorm")) for name in ("self_attn", "feedforward")
        )
        return [
            Stage(norm(at / "input_layernorm"), mixer, update=after_mixer),
            Stage(norm(at / "post_attention_layernorm"), *terms, update=after_ffn),
        ]

    def layer(i: int, at: Weights) -> list[Stage]:
        return stages(at, mixer(i, at), *ffn(c, i, at / "mlp", activation))

    def draft(at: Weights) -> list[Stage]:
        if c.flag("nextn_is_sparse", default=False):
            return stages(at, attention(at), *sparse(c, at / "mlp", activation))
        return stages(at, attention(at), dense(c, at / "mlp", activation))

    name_map = gated_delta_spelling(c)
    return Decoder(c, layer, norm, name_map=name_map, next_n=next_n(c, norm, draft))
