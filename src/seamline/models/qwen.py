"""Qwen2 and Qwen3, dense and MoE. Qwen2 has biases on q, k and v, and a gated shared expert; Qwen3 norms each head.

Qwen3-VL adds an image's features to the residual, and has a rope of three axes (M-RoPE), which agree for text.
"""

from collections.abc import Callable
from typing import Any

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.heads import Heads
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.experts import dense, is_moe_layer, routed_experts, shared_experts
from seamline.models.layers import FULL, SLIDING, gqa, layer_type, pre_norm, rms_norm, window_of
from seamline.models.registry import family

QWEN_RENAMES = [(r"\.mlp\.shared_expert\.", ".mlp.shared_experts.")]


@family("Qwen2ForCausalLM")
def qwen2(config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=32)
    first_sliding = config.size("max_window_layers", default=28, minimum=0)
    return _decoder(config, lambda i: i >= first_sliding, qkv_bias=True, output_bias=False)


@family("Qwen2MoeForCausalLM")
def qwen2_moe(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=16,
        n_routed_experts=60,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
    )
    window_layers = config.size("max_window_layers", default=28, minimum=0)
    qkv_bias = config.flag("qkv_bias", default=True)
    return _decoder(config, lambda i: i % 2 == 0 and i < window_layers, qkv_bias=qkv_bias, output_bias=False)


@family("Qwen3ForCausalLM")
def qwen3(config: Config) -> Decoder:
    config = config.with_defaults(head_dim=128, num_key_value_heads=32)
    first_sliding = config.size("max_window_layers", default=28, minimum=0)
    return _decoder(config, lambda i: i >= first_sliding, qk_norm=rms_norm(config))


@family("Qwen3MoeForCausalLM")
def qwen3_moe(config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=4, n_routed_experts=128, moe_intermediate_size=768)
    return _decoder(config, lambda i: True, qk_norm=rms_norm(config))


@family("Qwen3VLForConditionalGeneration")
def qwen3_vl(config: Config) -> Decoder:
    return qwen3(config.with_defaults(rope_theta=5e5))


@family("Qwen3VLMoeForConditionalGeneration")
def qwen3_vl_moe(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=16,
        rope_theta=5e5,
        n_routed_experts=60,
        moe_intermediate_size=1408,
        norm_topk_prob=True,
    )
    return _decoder(config, lambda i: True, qk_norm=rms_norm(config))


def _decoder(config: Config, slides_by_default: Callable[[int], bool], **attention_options: Any) -> Decoder:
    """`slides_by_default` says which layers have a window, for a config that does not list them."""
    config = config.with_defaults(sliding_window=4096)
    norm = rms_norm(config)
    window = window_of(config)
    if not config.flag("use_sliding_window", default=False):
        window = None
    rope = qwen_rope(config, mrope_section=(24, 20, 20))

    # An image brings its embedding, and one more feature from each of the tower's deepstack blocks.
    image_features = 0
    if config.has("vision_config"):
        deepstack = config.section("vision_config").sizes("deepstack_visual_indexes", default=(8, 16, 24))
        image_features = 1 + len(deepstack)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        default = SLIDING if slides_by_default(i) else FULL
        slides = layer_type(config, i, (SLIDING, FULL), default) == SLIDING
        attention = gqa(config, at, rope=rope, window=window if slides else None, **attention_options)
        return pre_norm(at, norm, attention, *qwen_ffn(config, i, at / "mlp"))

    return Decoder(config, layer, norm, name_map=WeightNameMap(QWEN_RENAMES), features=image_features)


def qwen_rope(config: Config, mrope_section: tuple[int, int, int]) -> Rope:
    """With a vision tower it has three axes, and `mrope_section` is the family's default."""
    rope = Rope.of_heads(config, Heads.read(config).width)
    return rope.on_three_axes(config, mrope_section) if config.has("vision_config") else rope


def qwen_ffn(config: Config, i: int, at: WeightPath, experts_at: WeightPath | None = None) -> list[Block]:
    """The shared expert has a gate. `experts_at` is for routed experts that lie outside the layer."""
    if not is_moe_layer(config, i):
        return [dense(config, at)]
    return [routed_experts(config, experts_at or at), *shared_experts(config, at, gate=at / "shared_expert_gate")]
