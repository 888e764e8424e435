"""Kimi-Linear: KDA, and MLA without rope. Kimi-K3 adds latent experts, and attention residuals.

With attention residuals, the residual keeps one stream for the embedding and one for each block of layers. A stage
attends over those streams to make its input, and adds its output to the newest.
"""

import math
from dataclasses import replace
from functools import partial

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.mla import LATENT_EPS
from seamline.blocks.mlp import SWIGLU
from seamline.blocks.norm import RMSNorm
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import AddOutput, ReadRule, UpdateRule
from seamline.blocks.streams import SnapshotRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Activation
from seamline.models.delta_nets import KDA_CONVOLUTIONS, KDA_RENAMES, kda, kda_heads
from seamline.models.experts import (
    SIGMOID_ROUTING,
    ffn,
    is_moe_layer,
    latent_moe_stages,
    routed_experts,
    shared_experts,
)
from seamline.models.layers import FULL, LINEAR, layer_type, mla, rms_norm
from seamline.models.mistral import MIXTRAL_RENAMES
from seamline.models.registry import family

ALIASES = {
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
}


@family("KimiLinearForCausalLM", aliases=ALIASES)
def kimi_linear(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        mla_use_nope=True,
        first_k_dense_replace=1,
        n_routed_experts=256,
        moe_intermediate_size=1024,
        n_shared_experts=1,
        routed_scaling_factor=2.446,
        **SIGMOID_ROUTING,
    )
    return _decoder(config, latent_eps=LATENT_EPS, kda_eps=config.number("rms_norm_eps"))


@family("KimiK3ForConditionalGeneration", "KimiK3LinearForCausalLM", aliases=ALIASES)
def kimi_k3(config: Config) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-6, mla_use_nope=True, **SIGMOID_ROUTING)
    return _decoder(config, latent_eps=config.number("rms_norm_eps"), kda_eps=1e-5)


def _decoder(config: Config, latent_eps: float, kda_eps: float) -> Decoder:
    config.require("mla_use_nope", True)
    norm = rms_norm(config)
    activation = _activation(config)
    kda_config = config.section("linear_attn_config")
    block_size = config.size("attn_res_block_size", default=0, minimum=0)  # 0 is a plain residual

    def streams_after(num_layers: int) -> int:
        """The embedding, and one sum of outputs for each block of layers that has begun. The last still grows."""
        return 1 + math.ceil(num_layers / block_size) if block_size else 1

    def read(owner: WeightPath, name: str, num_streams: int, norm_at: WeightPath) -> ReadRule:
        if not block_size:
            return norm(norm_at)
        return SnapshotRead(num_streams, norm(owner / f"{name}_res_norm"), owner / f"{name}_res_proj", norm(norm_at))

    def linear_attention(at: WeightPath) -> Block:
        lower_bound = kda_config.number("gate_lower_bound") if kda_config.has("gate_lower_bound") else None
        full_rank = kda_config.flag("use_full_rank_gate", default=False)
        return kda(config, at, partial(RMSNorm, eps=kda_eps), lower_bound, full_rank_output_gate=full_rank)

    def attention(at: WeightPath) -> Block:
        is_gated = config.flag("mla_use_output_gate", default=False)
        gate = OutputGate(Direct(at / "self_attn.g_proj")) if is_gated else None
        return mla(config, at, norm=lambda at, width: RMSNorm(at, latent_eps), gate=gate)

    def ffn_stages(i: int, at: WeightPath, ffn_read: ReadRule, update: UpdateRule) -> list[Stage]:
        if not is_moe_layer(config, i) or not config.has("routed_expert_hidden_size"):
            return [Stage(ffn_read, *ffn(config, i, at, activation), update=update)]
        latent = (at / "routed_expert_down_proj", config.size("routed_expert_hidden_size"))
        moe = replace(routed_experts(config, at, activation), latent=latent)
        shared = shared_experts(config, at, activation)
        latent_norm = norm(at / "routed_expert_norm") if config.flag("latent_moe_use_norm", default=False) else None
        return latent_moe_stages(ffn_read, moe, shared, at / "routed_expert_up_proj", latent_norm, update)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        num_streams = streams_after(i + 1)
        update = AddOutput(into=range(num_streams - 1, num_streams))
        mixer = linear_attention(at) if _is_kda(config, i) else attention(at)
        mixer_read = read(at, "self_attention", streams_after(i), at / "input_layernorm")
        ffn_read = read(at, "mlp", num_streams, at / "post_attention_layernorm")
        return [Stage(mixer_read, mixer, update=update), *ffn_stages(i, at / "mlp", ffn_read, update)]

    def final_read(at: WeightPath) -> ReadRule:
        return read(WeightPath("model"), "output_attn", streams_after(config.size("num_hidden_layers")), at)

    name_map = WeightNameMap(
        [*MIXTRAL_RENAMES, *KDA_RENAMES], [KDA_CONVOLUTIONS], padded={"A_log": kda_heads(config).count}
    )
    logit_scale = config.number("logit_scale", default=1.0)
    return Decoder(config, layer, final_read, logit_scale=logit_scale, name_map=name_map)


def _is_kda(config: Config, i: int) -> bool:
    kda_config = config.section("linear_attn_config")
    if kda_config.has("kda_layers"):
        kda_layers = kda_config.sizes("kda_layers")  # counted from 1
        default = LINEAR if i + 1 in kda_layers else FULL
    else:
        default = FULL if i > 0 and i % 4 == 0 else LINEAR
    return layer_type(config, i, (LINEAR, FULL), default) == LINEAR


def _activation(config: Config) -> Activation:
    """SiTU is SwiGLU with both of its linear factors softly capped."""
    if config.choice("hidden_act", ("silu", "situ"), default="silu") == "silu":
        return SWIGLU
    up_cap = config.number("activation_situ_linear_beta", default=0.0) or math.inf
    return Activation(cap=config.number("activation_situ_beta"), up_cap=up_cap)
