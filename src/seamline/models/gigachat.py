"""GigaChat 3.5: Gated DeltaNet and gated MLA, DeepSeek-V3's experts, and a gated norm on both sides of each stage."""

from dataclasses import replace

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.norm import GatedNorm, RMSNorm
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import NormThenAdd, ReadRule
from seamline.checkpoint.config import Config
from seamline.models.delta_nets import gated_delta_net, gated_delta_net_names
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, clamped_swiglu, dense, ffn, moe_ffn
from seamline.models.layers import FULL, LINEAR, layer_type, mla, rms_norm
from seamline.models.registry import family

NORM_BOTTLENECK = 16  # no config key holds it

# What each kind of norm adds to its stored weights.
NORM_OFFSETS = {"ZeroCenteredGatedNorm": 1.0, "GatedNorm": 0.0}
DELTA_NET_NORM_OFFSETS = {"gated_rmsnorm_sigmoid": 0.0, "gated_rmsnorm_sigmoid_zero_centered": 1.0}


@family("GigaChat35ForCausalLM")
def gigachat35(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-6,
        rope_theta=1e5,
        first_k_dense_replace=1,
        n_shared_experts=2,
        routed_scaling_factor=2.5,
        **SIGMOID_ROUTING,
    )
    config.require("layernorm_type", "pre_post")
    config.require("output_gate_type", "sigmoid")
    config.require("linear_attn_o_norm_eps", config.number("rms_norm_eps"))
    hidden = config.size("hidden_size")
    activation = clamped_swiglu(config, "swiglu_limit")
    norm_type = config.choice("norm_type", NORM_OFFSETS, default="ZeroCenteredGatedNorm")
    ungated_norm = rms_norm(config, offset=NORM_OFFSETS[norm_type])
    gating_weight = config.number("layernorm_gating_weight", default=2.0)
    delta_net_gating = config.choice("linear_gating_type", DELTA_NET_NORM_OFFSETS, default="gated_rmsnorm_sigmoid")

    def norm(at: WeightPath, scale: float = 1.0) -> ReadRule:
        return GatedNorm(replace(ungated_norm(at), scale=scale * gating_weight), NORM_BOTTLENECK)

    def latent_norm(at: WeightPath, width: int) -> ReadRule:
        is_rescaled = config.flag("use_mla_scaling_factor", default=True)
        return norm(at, scale=(hidden / width) ** 0.5 if is_rescaled else 1.0)

    def delta_net_norm(at: WeightPath) -> RMSNorm:
        unscaled = rms_norm(config, offset=DELTA_NET_NORM_OFFSETS[delta_net_gating])
        return replace(unscaled(at), scale=config.number("linear_sigmoid_gate_scale", default=2.0))

    def attention(at: WeightPath) -> Block:
        is_gated = config.flag("gated_attention", default=True)
        gate = OutputGate(Direct(at / "self_attn.gate_proj")) if is_gated else None
        return mla(config, at, norm=latent_norm, gate=gate)

    def mixer(i: int, at: WeightPath) -> Block:
        default = FULL if i in config.sizes("full_attention_layers", default=()) else LINEAR
        if layer_type(config, i, (LINEAR, FULL), default) == LINEAR:
            return gated_delta_net(config, at, delta_net_norm, gate_function="sigmoid")
        return attention(at)

    def sandwich_norm(at: WeightPath, mixer: Block, *ffn_blocks: Block) -> list[Stage]:
        mixer_update = NormThenAdd(norm(at / "post_self_attn_layernorm"))
        ffn_update = NormThenAdd(norm(at / "post_feedforward_layernorm"))
        return [
            Stage(norm(at / "input_layernorm"), mixer, update=mixer_update),
            Stage(norm(at / "post_attention_layernorm"), *ffn_blocks, update=ffn_update),
        ]

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return sandwich_norm(at, mixer(i, at), *ffn(config, i, at / "mlp", activation))

    def draft_layer(at: WeightPath) -> list[Stage]:
        if config.flag("nextn_is_sparse", default=False):
            return sandwich_norm(at, attention(at), *moe_ffn(config, at / "mlp", activation))
        return sandwich_norm(at, attention(at), dense(config, at / "mlp", activation))

    name_map = gated_delta_net_names(config)
    return Decoder(config, layer, norm, name_map=name_map, next_n=next_n(config, norm, draft_layer))
