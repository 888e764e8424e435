"""Norms, attention and the order of a layer's stages, as most families have them. `at` is the layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from seamline.blocks.attention import Attention
from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mla import LatentAttention, LatentHeads
from seamline.blocks.norm import NormAt, RMSNorm
from seamline.blocks.rope import NO_ROPE, Rope
from seamline.blocks.rules import ReadRule
from seamline.blocks.streams import Hyper, HyperRead
from seamline.checkpoint.config import Config

# The entries of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"


def rms_norm(config: Config, eps: float = 1e-6, offset: float = 0.0) -> NormAt:
    """`eps` is the family's default. `offset` is added to each stored weight."""
    return partial(RMSNorm, eps=config.number("rms_norm_eps", default=eps), offset=offset)


def pre_norm(at: WeightPath, norm: Callable[[WeightPath], ReadRule], mixer: Block, *ffn_blocks: Block) -> list[Stage]:
    """The usual layer: attention or a recurrence, and then an FFN, each after a norm of the residual."""
    return [
        Stage(norm(at / "input_layernorm"), mixer),
        Stage(norm(at / "post_attention_layernorm"), *ffn_blocks),
    ]


def hyper_pre_norm(at: WeightPath, hyper: Hyper, norm: NormAt, mixer: Block, *ffn_blocks: Block) -> list[Stage]:
    """The same layer on a residual of several streams, with hyper-connections."""
    mixer_read = HyperRead(at / "attn_hc", hyper, norm(at / "input_layernorm"))
    ffn_read = HyperRead(at / "ffn_hc", hyper, norm(at / "post_attention_layernorm"))
    return [
        Stage(mixer_read, mixer, update=hyper),
        Stage(ffn_read, *ffn_blocks, update=hyper),
    ]


def layer_type(config: Config, i: int, implemented: Sequence[str], default: str) -> str:
    """Layer i's entry in `layer_types`, or `default` for a config without that list. Any other type is refused."""
    return config.of_layer(i, "layer_types").choice("layer_types", implemented, default=default)


def window_of(config: Config) -> int | None:
    """The sliding window. None if there is none, or if every position is within it anyway."""
    window = config.size("sliding_window", default=0, minimum=0)
    return window if 0 < window < config.context_length else None


def gqa(config: Config, at: WeightPath, **options: Any) -> Attention:
    """Grouped-query attention. `options` are fields of `Attention`, and replace what the config says."""
    heads = Heads.read(config)
    bias = config.flag("attention_bias", default=False)
    options.setdefault("rope", Rope.of_heads(config, heads.width))
    options.setdefault("qkv_bias", bias)
    options.setdefault("output_bias", bias)
    return Attention(at / "self_attn", config.size("hidden_size"), heads, **options)


def mla(config: Config, at: WeightPath, **options: Any) -> LatentAttention:
    """Multi-head latent attention. `options` are further fields of `LatentAttention`."""
    heads = LatentHeads.read(config)
    rope = Rope.read(config, heads.rotary, interleaved=config.flag("rope_interleave", default=True))
    if config.flag("mla_use_nope", default=False):
        rope = NO_ROPE
    bias = config.flag("attention_bias", default=False)
    return LatentAttention(at / "self_attn", config.size("hidden_size"), heads, rope, bias, **options)
