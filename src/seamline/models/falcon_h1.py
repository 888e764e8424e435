"""Falcon-H1: attention and Mamba-2 side by side on one input, then SwiGLU, with a multiplier on nearly everything."""

from functools import partial

from seamline.blocks.attention import Attention
from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mamba import Mamba2
from seamline.blocks.mlp import MLP
from seamline.blocks.norm import RMSNorm
from seamline.blocks.rope import Rope
from seamline.blocks.rules import Add
from seamline.checkpoint.config import Config
from seamline.errors import CheckpointError
from seamline.models.registry import family


@family("FalconH1ForCausalLM")
def falcon_h1(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=8, mamba_d_ssm=1024)
    c.require("attn_layer_indices")
    c.require("mamba_use_mlp", True)
    hidden, heads, eps = c.size("hidden_size"), Heads.read(c), c.number("rms_norm_eps", default=1e-5)
    norm, rope = partial(RMSNorm, eps=eps), Rope.of_heads(c, heads.width)
    bias = c.flag("attention_bias", default=False)

    def multiplier(name: str) -> float:
        return c.number(f"{name}_multiplier", default=1.0)

    def multipliers(name: str, count: int) -> tuple[float, ...]:
        values = c.numbers(f"{name}_multipliers", default=(1.0,) * count)
        if len(values) != count:
            raise CheckpointError(f"The config's {name}_multipliers must list {count} numbers. Correct config.json.")
        return values

    attention = partial(
        Attention,
        scale=multiplier("key") * heads.width**-0.5,
        qkv_bias=bias,
        output_bias=bias,
        input_scale=multiplier("attention_in"),
        output_scale=multiplier("attention_out"),
    )
    inner, count = c.size("mamba_d_ssm", default=c.size("mamba_expand", default=2) * hidden), c.size("mamba_n_heads")
    c.require("mamba_d_head", "auto", inner // count)
    mamba = partial(
        Mamba2,
        heads=Heads(count, c.size("mamba_n_groups", default=1), inner // count),
        state_size=c.size("mamba_d_state"),
        taps=c.size("mamba_d_conv", default=4),
        norm_eps=eps if c.flag("mamba_rms_norm", default=False) else None,
        norm_before_gate=c.flag("mamba_norm_before_gate", default=True),
        conv_bias=c.flag("mamba_conv_bias", default=True),
        input_bias=c.flag("mamba_proj_bias", default=False),
        output_bias=c.flag("projectors_bias", default=False),
        dt_limits=c.interval("time_step_limit", default=(0.0, float("inf"))),
        input_scale=multiplier("ssm_in"),
        part_scales=multipliers("ssm", 5),
        output_scale=multiplier("ssm_out"),
    )
    gate, down = multipliers("mlp", 2)
    ffn = partial(MLP, bias=c.flag("mlp_bias", default=False), gate_scale=gate, output_scale=down)

    def layer(i: int, at: Weights) -> list[Stage]:
        mixers = attention(at / "self_attn", hidden, heads, rope), mamba(at / "mamba", hidden)
        return [
            Stage(norm(at / "input_layernorm"), *mixers),
            Stage(norm(at / "pre_ff_layernorm"), ffn(at / "feed_forward", hidden, c.size("intermediate_size"))),
        ]

    return Decoder(
        c,
        layer,
        lambda at: norm(Weights("model.final_layernorm")),
        embedding=Add(multiplier("embedding")),
        logit_scale=multiplier("lm_head"),
    )
