"""Qwen2 and Qwen3, dense and MoE. Qwen2 has biases on q, k and v, and a gated shared expert; Qwen3 norms each head.

Qwen3-VL adds a picture's features to the residual, and has a rope of three axes, which agree for text.
"""

from collections.abc import Callable
from typing import Any

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.models.experts import dense, expert_sizes, is_sparse, routed, shared_expert
from seamline.models.layers import gqa, layer_is, pre_norm, rms_norm, window_of
from seamline.models.registry import family


@family("Qwen2ForCausalLM")
def qwen2(c: Config) -> Decoder:
    first = c.size("max_window_layers", default=28, least=0)
    return _qwen(c.with_defaults(num_key_value_heads=32), lambda i: i >= first, qkv_bias=True, output_bias=False)


@family("Qwen2MoeForCausalLM")
def qwen2_moe(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=16, **expert_sizes(60, 1408), shared_expert_intermediate_size=5632)
    stop, bias = c.size("max_window_layers", default=28, least=0), c.flag("qkv_bias", default=True)
    return _qwen(c, lambda i: i % 2 == 0 and i < stop, qkv_bias=bias, output_bias=False)


@family("Qwen3ForCausalLM")
def qwen3(c: Config) -> Decoder:
    first = c.size("max_window_layers", default=28, least=0)
    return _qwen(c.with_defaults(head_dim=128, num_key_value_heads=32), lambda i: i >= first, qk_norm=rms_norm(c))


@family("Qwen3MoeForCausalLM")
def qwen3_moe(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=4, **expert_sizes(128, 768))
    return _qwen(c, lambda i: True, qk_norm=rms_norm(c))


@family("Qwen3VLForConditionalGeneration")
def qwen3_vl(c: Config) -> Decoder:
    return qwen3(c.with_defaults(rope_theta=5e5))


@family("Qwen3VLMoeForConditionalGeneration")
def qwen3_vl_moe(c: Config) -> Decoder:
    return qwen3_moe(
        c.with_defaults(rope_theta=5e5, num_key_value_heads=16, **expert_sizes(60, 1408), norm_topk_prob=True)
    )


def _qwen(c: Config, slides: Callable[[int], bool], **attention: Any) -> Decoder:
    """`slides` says which layers would have a window, for a config that does not list them."""
    norm, window = rms_norm(c), window_of(c.with_defaults(sliding_window=4096))
    window = window if c.flag("use_sliding_window", default=False) else None
    rope, features = sight_of(c, (24, 20, 20), depths=(8, 16, 24))

    def layer(i: int, at: Weights) -> list[Stage]:
        own = window if layer_is(c, i, "sliding_attention", unlisted=slides(i)) else None
        mixer = gqa(c, at, rope=rope, window=own, **attention)
        return pre_norm(at, norm, mixer, *qwen_ffn(c, i, at / "mlp"))

    return Decoder(c, layer, norm, features=features)


def sight_of(c: Config, sections: tuple[int, int, int], depths: tuple[int, ...] = ()) -> tuple[Rope, int]:
    """The rope, and how many features a picture brings: its embedding, and those from the tower's depths."""
    rope = Rope.of_heads(c, Heads.read(c).width)
    if not c.has("vision_config"):
        return rope, 0
    depths = depths and c.section("vision_config").sizes("deepstack_visual_indexes", default=depths)
    return rope.on_three_axes(c, sections), 1 + len(depths)


def qwen_ffn(c: Config, i: int, at: Weights, experts_at: Weights | None = None) -> list[Block]:
    if not is_sparse(c, i):
        return [dense(c, at)]
    return [routed(c, experts_at or at), *shared_expert(c, at, gate=at / "shared_expert_gate")]
