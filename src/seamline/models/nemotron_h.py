"""Nemotron-H: one stage a layer, in any order. Mamba-2, attention without rope, and ReLU² FFNs, dense or routed."""

import math
from dataclasses import replace

from seamline.blocks.attention import Attention
from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mamba import Mamba2
from seamline.blocks.rope import NO_ROPE
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.operands import Activation
from seamline.models.drafts import MTP, next_n
from seamline.models.experts import SIGMOID_ROUTING, dense, latent_stages, routed, shared_expert
from seamline.models.layers import layer_kind, rms_norm
from seamline.models.registry import family

KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
RELU2 = Activation("relu2", gated=False)


@family("NemotronHForCausalLM")
def nemotron_h(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, head_dim=128, rms_norm_eps=1e-5, n_shared_experts=1)
    c = c.with_defaults(num_key_value_heads=8, moe_intermediate_size=7688, shared_expert_intermediate_size=7688)
    if not c.has("layer_types"):
        c = c.replace(layer_types=_kinds(c, "hybrid_override_pattern"))
    c = c.with_defaults(num_hidden_layers=c.length("layer_types"))
    c.require("hidden_act", "relu2")
    c.require("mamba_hidden_act", "silu")
    hidden, norm = c.size("hidden_size"), rms_norm(c)

    def mamba(at: Weights) -> Block:
        bias = c.flag("use_bias", default=False)
        return Mamba2(
            at,
            hidden,
            Heads(c.size("mamba_num_heads"), c.size("mamba_n_groups", default=8), c.size("mamba_head_dim")),
            state_size=c.size("ssm_state_size"),
            taps=c.size("mamba_d_conv", default=4),
            norm_eps=c.number("rms_norm_eps"),
            conv_bias=c.flag("mamba_conv_bias", default=True),
            input_bias=bias,
            output_bias=bias,
            dt_limits=c.interval("mamba_dt_limit", default=(0.0, math.inf)),
        )

    def stages(kind: str, at: Weights) -> list[Stage]:
        read, mixer = norm(at / "norm"), at / "mixer"
        if kind == "linear_attention":
            return [Stage(read, mamba(mixer))]
        if kind == "full_attention":
            return [Stage(read, Attention(mixer, hidden, Heads.read(c), NO_ROPE))]
        if kind == "mlp":
            return [Stage(read, dense(c, mixer, RELU2))]
        moe, shared = routed(c, mixer, RELU2), shared_expert(c, mixer, RELU2)
        if not c.has("moe_latent_size"):
            return [Stage(read, moe, *shared)]
        moe = replace(moe, latent=(mixer / "fc1_latent_proj", c.size("moe_latent_size")))
        return latent_stages(read, moe, shared, mixer / "fc2_latent_proj")

    def layer(i: int, at: Weights) -> list[Stage]:
        return stages(layer_kind(c, i, *KINDS.values()), at)

    def draft(_: Weights) -> list[Stage]:
        listed = c.texts("mtp_layers_block_type")
        if c.has("mtp_hybrid_override_pattern") or not listed:
            listed = tuple(_kinds(c.with_defaults(mtp_hybrid_override_pattern="*E"), "mtp_hybrid_override_pattern"))
        own = c.replace(layer_types=list(listed))
        kinds = [layer_kind(own, i, *KINDS.values()) for i in range(len(listed))]
        return [stage for i, kind in enumerate(kinds) for stage in stages(kind, Weights("mtp.layers") / i)]

    own = next_n(c, norm, draft, at=MTP, renames=[(r"^mtp\.layers\.\d+\.shared_head\.", f"{MTP}.shared_head.")])
    return Decoder(c, layer, norm, name_map=WeightNameMap([(r"^model\.norm_f\.", "model.norm.")]), next_n=own)


def _kinds(c: Config, key: str) -> list[str]:
    if not set(pattern := c.text(key)) <= KINDS.keys():
        raise CheckpointError(f"The config's {key} may have only the letters {' '.join(KINDS)}.")
    return [KINDS[letter] for letter in pattern]
