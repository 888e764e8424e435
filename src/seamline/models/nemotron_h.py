"""Nemotron-H: one stage a layer, in any order. Mamba-2, attention without rope, and ReLU² FFNs, dense or routed."""

import math
from dataclasses import replace

from seamline.blocks.attention import Attention
from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mamba import Mamba2
from seamline.blocks.rope import NO_ROPE
from seamline.blocks.rules import ReadRule
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.kernels.operands import Activation
from seamline.models.drafts import MTP, next_n
from seamline.models.experts import SIGMOID_ROUTING, dense, latent_moe_stages, routed_experts, shared_experts
from seamline.models.layers import FULL, LINEAR, layer_type, rms_norm
from seamline.models.registry import family

ALIASES = {
    "layer_norm_epsilon": "rms_norm_eps",
    "mlp_hidden_act": "hidden_act",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}

NAME_MAP = WeightNameMap(
    [
        (r"^backbone\.", "model."),
        (r"^model\.embeddings\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
    ]
)
DRAFT_RENAMES = [(r"^mtp\.layers\.\d+\.shared_head\.", f"{MTP}.shared_head.")]

LAYER_TYPES = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}  # by their letters in a pattern
RELU2 = Activation("relu2", gated=False)


@family("NemotronHForCausalLM", aliases=ALIASES)
def nemotron_h(config: Config) -> Decoder:
    if not config.has("layer_types", "hybrid_override_pattern"):
        raise CheckpointError("The config has no layers_block_type or hybrid_override_pattern. Correct config.json.")
    if not config.has("layer_types"):
        config = config.replace(layer_types=_parse_pattern(config, "hybrid_override_pattern"))
    config = config.with_defaults(
        num_hidden_layers=config.length("layer_types"),
        rms_norm_eps=1e-5,
        head_dim=128,
        num_key_value_heads=8,
        moe_intermediate_size=7688,
        n_shared_experts=1,
        shared_expert_intermediate_size=7688,
        **SIGMOID_ROUTING,
    )
    config.require("hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu")
    norm = rms_norm(config)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return _stages(config, i, norm(at / "norm"), at / "mixer")

    def draft_layer(_: WeightPath) -> list[Stage]:
        """The draft is several of this family's short layers."""
        layer_types = _draft_layer_types(config)
        draft_config = config.replace(layer_types=layer_types)
        stages = []
        for i in range(len(layer_types)):
            at = WeightPath("mtp.layers") / i
            stages += _stages(draft_config, i, norm(at / "norm"), at / "mixer")
        return stages

    draft = next_n(config, norm, draft_layer, at=MTP, renames=DRAFT_RENAMES)
    return Decoder(config, layer, norm, name_map=NAME_MAP, next_n=draft)


def _stages(config: Config, i: int, read: ReadRule, at: WeightPath) -> list[Stage]:
    block_type = layer_type(config, i, tuple(LAYER_TYPES.values()), default=LINEAR)
    if block_type == LINEAR:
        return [Stage(read, _mamba(config, at))]
    if block_type == FULL:
        return [Stage(read, Attention(at, config.size("hidden_size"), Heads.read(config), NO_ROPE))]
    if block_type == "mlp":
        return [Stage(read, dense(config, at, RELU2))]

    moe = routed_experts(config, at, RELU2)
    shared = shared_experts(config, at, RELU2)
    if not config.has("moe_latent_size"):
        return [Stage(read, moe, *shared)]
    moe = replace(moe, latent=(at / "fc1_latent_proj", config.size("moe_latent_size")))
    return latent_moe_stages(read, moe, shared, at / "fc2_latent_proj")


def _mamba(config: Config, at: WeightPath) -> Mamba2:
    num_groups = config.size("mamba_n_groups", default=8)
    bias = config.flag("use_bias", default=False)
    return Mamba2(
        at,
        config.size("hidden_size"),
        Heads(config.size("mamba_num_heads"), num_groups, config.size("mamba_head_dim")),
        state_size=config.size("ssm_state_size"),
        taps=config.size("mamba_d_conv", default=4),
        norm_eps=config.number("rms_norm_eps"),
        conv_bias=config.flag("mamba_conv_bias", default=True),
        input_bias=bias,
        output_bias=bias,
        dt_limits=config.interval("mamba_dt_limit", default=(0.0, math.inf)),
    )


def _draft_layer_types(config: Config) -> list[str]:
    listed = config.texts("mtp_layers_block_type")
    if listed and not config.has("mtp_hybrid_override_pattern"):
        return list(listed)
    return _parse_pattern(config, "mtp_hybrid_override_pattern", default="*E")


def _parse_pattern(config: Config, key: str, default: str | None = None) -> list[str]:
    pattern = config.text(key, default)
    if any(letter not in LAYER_TYPES for letter in pattern):
        raise CheckpointError(f"The config's {key} may have only the letters {' '.join(LAYER_TYPES)}.")
    return [LAYER_TYPES[letter] for letter in pattern]
