"""Kimi-Linear: KDA, and MLA without rope. Kimi-K3 adds latent experts, and attention over the residual's past."""

import math
from dataclasses import replace
from functools import partial

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.mla import LATENT_EPS
from seamline.blocks.mlp import SWIGLU
from seamline.blocks.norm import RMSNorm
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import Add, Read
from seamline.blocks.streams import SnapshotRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Activation
from seamline.models.delta_nets import KDA_CONVOLUTIONS, kda, kda_heads
from seamline.models.experts import SIGMOID_ROUTING, expert_sizes, ffn, is_sparse, latent_stages, routed, shared_expert
from seamline.models.layers import layer_is, mla, rms_norm
from seamline.models.registry import family


@family("KimiLinearForCausalLM")
def kimi_linear(c: Config) -> Decoder:
    c = c.with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1, n_shared_experts=1, routed_scaling_factor=2.446)
    c = c.with_defaults(**expert_sizes(256, 1024))
    return _kimi(c, latent_eps=LATENT_EPS, kda_eps=c.number("rms_norm_eps"))


@family("KimiK3ForConditionalGeneration", "KimiK3LinearForCausalLM")
def kimi_k3(c: Config) -> Decoder:
    return _kimi(c, latent_eps=c.number("rms_norm_eps", default=1e-6), kda_eps=1e-5)


def _kimi(c: Config, latent_eps: float, kda_eps: float) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, mla_use_nope=True)
    c.require("mla_use_nope", True)
    norm, linear, activation = rms_norm(c), c.section("linear_attn_config"), _activation(c)
    block = c.size("attn_res_block_size", default=0, least=0)

    def snapshots(layers: int) -> int:
        """The embedding, and one sum of outputs for each block of layers that has begun. The last still grows."""
        return 1 + -(-layers // block) if block else 1

    def read(owner: Weights, name: str, streams: int, then: Weights) -> Read:
        scoring = norm(owner / f"{name}_res_norm"), owner / f"{name}_res_proj"
        return SnapshotRead(streams, *scoring, norm(then)) if block else norm(then)

    def mixer(i: int, at: Weights) -> Block:
        recurs = i + 1 in linear.sizes("kda_layers") if linear.has("kda_layers") else i == 0 or i % 4 > 0
        if layer_is(c, i, "linear_attention", unlisted=recurs):
            floor = linear.number("gate_lower_bound") if linear.has("gate_lower_bound") else None
            full_rank = ("g",) if linear.flag("use_full_rank_gate", default=False) else ()
            return kda(c, at, partial(RMSNorm, eps=kda_eps), floor, full_rank)
        gate = OutputGate(Direct(at / "self_attn.g_proj")) if c.flag("mla_use_output_gate", default=False) else None
        return mla(c, at, norm=lambda at, _: RMSNorm(at, latent_eps), gate=gate)

    def layer(i: int, at: Weights) -> list[Stage]:
        streams, mlp = snapshots(i + 1), at / "mlp"
        update = Add(into=range(streams - 1, streams))
        first = Stage(read(at, "self_attention", snapshots(i), at / "input_layernorm"), mixer(i, at), update=update)
        second = read(at, "mlp", streams, at / "post_attention_layernorm")
        if not (is_sparse(c, i) and c.has("routed_expert_hidden_size")):
            return [first, Stage(second, *ffn(c, i, mlp, activation), update=update)]
        moe = replace(
            routed(c, mlp, activation), latent=(mlp / "routed_expert_down_proj", c.size("routed_expert_hidden_size"))
        )
        inner = norm(mlp / "routed_expert_norm") if c.flag("latent_moe_use_norm", default=False) else None
        shared = shared_expert(c, mlp, activation)
        return [first, *latent_stages(second, moe, shared, mlp / "routed_expert_up_proj", inner, update)]

    return Decoder(
        c,
        layer,
        partial(read, Weights("model"), "output_attn", snapshots(c.size("num_hidden_layers"))),
        logit_scale=c.number("logit_scale", default=1.0),
        name_map=WeightNameMap(fused=[KDA_CONVOLUTIONS], padded={"A_log": kda_heads(c).count}),
    )


def _activation(c: Config) -> Activation:
    """SiTU is SwiGLU with both of its linear factors softly capped."""
    if c.choice("hidden_act", ("silu", "situ"), default="silu") == "silu":
        return SWIGLU
    up_cap = c.number("activation_situ_linear_beta", default=0.0) or math.inf
    return Activation(cap=c.number("activation_situ_beta"), up_cap=up_cap)
