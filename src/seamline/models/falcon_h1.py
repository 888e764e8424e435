"""Falcon-H1: attention and Mamba-2 side by side on one input, then SwiGLU, with a multiplier on nearly everything."""

import math
from dataclasses import replace

from seamline.blocks.attention import Attention
from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mamba import Mamba2
from seamline.blocks.mlp import MLP
from seamline.blocks.rules import AddOutput
from seamline.checkpoint.config import Config
from seamline.errors import CheckpointError
from seamline.models.experts import dense
from seamline.models.layers import gqa, rms_norm
from seamline.models.registry import family


@family("FalconH1ForCausalLM")
def falcon_h1(config: Config) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5, num_key_value_heads=8, mamba_d_ssm=1024)
    config.require("attn_layer_indices")
    config.require("mamba_use_mlp", True)
    norm = rms_norm(config)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return [
            Stage(norm(at / "input_layernorm"), _attention(config, at), _mamba(config, at / "mamba")),
            Stage(norm(at / "pre_ff_layernorm"), _mlp(config, at / "feed_forward")),
        ]

    return Decoder(
        config,
        layer,
        lambda _: norm(WeightPath("model.final_layernorm")),
        embedding=AddOutput(config.number("embedding_multiplier", default=1.0)),
        logit_scale=config.number("lm_head_multiplier", default=1.0),
    )


def _attention(config: Config, at: WeightPath) -> Attention:
    head_width = Heads.read(config).width
    return gqa(
        config,
        at,
        scale=config.number("key_multiplier", default=1.0) * head_width**-0.5,
        input_scale=config.number("attention_in_multiplier", default=1.0),
        output_scale=config.number("attention_out_multiplier", default=1.0),
    )


def _mamba(config: Config, at: WeightPath) -> Mamba2:
    hidden = config.size("hidden_size")
    inner_width = config.size("mamba_d_ssm", default=config.size("mamba_expand", default=2) * hidden)
    num_heads = config.size("mamba_n_heads")
    head_width = inner_width // num_heads
    config.require("mamba_d_head", "auto", head_width)
    has_norm = config.flag("mamba_rms_norm", default=False)
    return Mamba2(
        at,
        hidden,
        Heads(num_heads, config.size("mamba_n_groups", default=1), head_width),
        state_size=config.size("mamba_d_state"),
        taps=config.size("mamba_d_conv", default=4),
        norm_eps=config.number("rms_norm_eps") if has_norm else None,
        norm_before_gate=config.flag("mamba_norm_before_gate", default=True),
        conv_bias=config.flag("mamba_conv_bias", default=True),
        input_bias=config.flag("mamba_proj_bias", default=False),
        output_bias=config.flag("projectors_bias", default=False),
        dt_limits=config.interval("time_step_limit", default=(0.0, math.inf)),
        input_scale=config.number("ssm_in_multiplier", default=1.0),
        part_scales=_multipliers(config, "ssm_multipliers", count=5),
        output_scale=config.number("ssm_out_multiplier", default=1.0),
    )


def _mlp(config: Config, at: WeightPath) -> MLP:
    gate_scale, output_scale = _multipliers(config, "mlp_multipliers", count=2)
    bias = config.flag("mlp_bias", default=False)
    return replace(dense(config, at), bias=bias, gate_scale=gate_scale, output_scale=output_scale)


def _multipliers(config: Config, key: str, count: int) -> tuple[float, ...]:
    multipliers = config.numbers(key, default=(1.0,) * count)
    if len(multipliers) != count:
        raise CheckpointError(f"The config's {key} must list {count} numbers. Correct config.json.")
    return multipliers
