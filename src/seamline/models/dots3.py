"""Dots3: latent attention with a gate on each head, either sparse, or within a window and of another shape."""

from dataclasses import replace
from typing import Any

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import ReadRule
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, dense, ffn
from seamline.models.indexers import token_indexer
from seamline.models.layers import FULL, INDEXED, SLIDING, layer_type, mla, pre_norm, rms_norm, window_of
from seamline.models.registry import family

ALIASES = {
    "sliding_window_size": "sliding_window",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "shared_experts_intermediate_size": "shared_expert_intermediate_size",
}

MLA_KEYS = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@family("Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration", aliases=ALIASES)
def dots3(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        q_lora_rank=1024,
        sliding_window=512,
        rope_theta=8e7,
        first_k_dense_replace=1,
        n_routed_experts=256,
        moe_intermediate_size=1536,
        n_shared_experts=1,
        shared_expert_intermediate_size=1536,
        **SIGMOID_ROUTING,
    )
    config.require("attention_gate_type", "headwise")
    config.require("swa_attention_gate_type", "headwise")
    hidden = config.size("hidden_size")
    norm = rms_norm(config)
    window = window_of(config)
    rescales_latents = config.flag("apply_mla_qkv_lora_rescale", default=True)
    uses_windows = config.flag("use_sliding_window", default=True)

    def type_of(i: int) -> str:
        slides = uses_windows and i >= 2 and i % 4 != 1
        return layer_type(config, i, (SLIDING, FULL, INDEXED), default=SLIDING if slides else FULL)

    def latent_norm(at: WeightPath, width: int) -> ReadRule:
        scale = (hidden / width) ** 0.5 if rescales_latents else 1.0
        return replace(norm(at), scale=scale)

    def gated_mla(layer_config: Config, at: WeightPath, **options: Any) -> Block:
        gate = OutputGate(Direct(at / "self_attn.g_proj"), per_head=True)
        rotary_norm = norm(at / "self_attn.k_rope_only_layernorm")
        return mla(layer_config, at, norm=latent_norm, rotary_norm=rotary_norm, gate=gate, **options)

    def attention(i: int, at: WeightPath) -> Block:
        if type_of(i) == SLIDING:
            return gated_mla(_sliding_config(config, i), at, window=window)
        # Only a config that transformers wrote has `per_layer_config`, and only there does "full" mean dense.
        sparse_by_default = type_of(i) == INDEXED or not config.has("per_layer_config")
        if not config.flag("use_dsa", default=sparse_by_default):
            return gated_mla(config.for_rope_of(FULL), at)
        layer_config = config.for_rope_of(INDEXED)
        return gated_mla(layer_config, at, indexer=token_indexer(layer_config, at))

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(i, at), *ffn(config, i, at / "mlp"))

    def draft_layer(at: WeightPath) -> list[Stage]:
        """It has the shape of the first sliding layer."""
        sliding_layers = (i for i in range(config.stored_layers) if type_of(i) == SLIDING)
        first_sliding = next(sliding_layers, config.stored_layers)
        mixer = gated_mla(_sliding_config(config, first_sliding), at, window=window)
        return pre_norm(at, norm, mixer, dense(config, at / "mlp"))

    draft = next_n(config, norm, draft_layer, own_embedding=WeightPath("mtp.embed_tokens"))
    return Decoder(config, layer, norm, next_n=draft)


def _sliding_config(config: Config, i: int) -> Config:
    """The config with the sizes and the rope of sliding layer i in place of the other layers'."""
    if config.has("per_layer_config"):
        listed = config.section("per_layer_config").section(f"{i}", f"{i:02}", f"{i:03}")
        sizes = {key: listed.size(key, default=config.size(key)) for key in MLA_KEYS}
    else:
        rotary_width = config.size("swa_head_dim", default=256) - config.size("swa_qk_nope_head_dim")
        swa = config.with_defaults(swa_qk_rope_head_dim=rotary_width)
        sizes = {key: swa.size(f"swa_{key}") for key in MLA_KEYS}

    sliding = config.replace(**sizes)
    if not config.has("rope_parameters", "rope_scaling"):  # either would speak for these layers too
        sliding = sliding.replace(rope_theta=config.number("swa_rope_theta", default=5e4))
    return sliding.for_rope_of(SLIDING)
