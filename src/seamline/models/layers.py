"""What most families' layers have in common, read from the config. A family changes the rest with `replace`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from seamline.blocks.attention import Attention
from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Stage
from seamline.blocks.heads import Heads
from seamline.blocks.mla import LatentAttention, LatentHeads
from seamline.blocks.norm import NormAt, RMSNorm
from seamline.blocks.rope import NO_ROPE, Rope
from seamline.blocks.rules import Read
from seamline.blocks.streams import Hyper, HyperRead
from seamline.checkpoint.config import Config


def rms_norm(c: Config, eps: float = 1e-6, offset: float = 0.0) -> NormAt:
    """`eps` is the family's default."""
    return partial(RMSNorm, eps=c.number("rms_norm_eps", default=eps), offset=offset)


def pre_norm(at: Weights, norm: Callable[[Weights], Read], mixer: Block, *terms: Block) -> list[Stage]:
    """A mixer, and then the terms of an FFN, each after a norm of the residual."""
    return [Stage(norm(at / "input_layernorm"), mixer), Stage(norm(at / "post_attention_layernorm"), *terms)]


def hyper_layer(at: Weights, hyper: Hyper, norm: NormAt, mixer: Block, *terms: Block) -> list[Stage]:
    """The same, on a residual of several streams."""
    return [
        Stage(HyperRead(at / "attn_hc", hyper, norm(at / "input_layernorm")), mixer, update=hyper),
        Stage(HyperRead(at / "ffn_hc", hyper, norm(at / "post_attention_layernorm")), *terms, update=hyper),
    ]


def layer_kind(c: Config, i: int, *kinds: str) -> str:
    """From `layer_types`, or the first of `kinds` for a config that has no such list."""
    return c.of_layer(i).choice("layer_types", kinds, default=kinds[0])


def layer_is(c: Config, i: int, kind: str, *others: str, unlisted: bool) -> bool:
    """Whether it is of that kind, and not full attention or one of `others`. Without a list, `unlisted` answers."""
    return layer_kind(c, i, kind, "full_attention", *others) == kind if c.has("layer_types") else unlisted


def window_of(c: Config) -> int | None:
    """None if every position is within it anyway."""
    window = c.size("sliding_window", default=0, least=0)
    return window if 0 < window < c.context_length else None


def gqa(c: Config, at: Weights, **options: Any) -> Attention:
    heads, bias = Heads.read(c), c.flag("attention_bias", default=False)
    usual: dict[str, Any] = {"rope": Rope.of_heads(c, heads.width), "qkv_bias": bias, "output_bias": bias}
    return Attention(at / "self_attn", c.size("hidden_size"), heads, **usual | options)


def mla(c: Config, at: Weights, **options: Any) -> LatentAttention:
    heads = LatentHeads.read(c)
    rope = Rope.read(c, heads.rotary, interleaved=c.flag("rope_interleave", default=True))
    rope = NO_ROPE if c.flag("mla_use_nope", default=False) else rope
    bias = c.flag("attention_bias", default=False)
    return LatentAttention(at / "self_attn", c.size("hidden_size"), heads, rope, bias, **options)
