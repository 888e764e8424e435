"""Dots3: latent attention with a gate on each head, either sparse, or within a window and of another shape."""

from dataclasses import replace
from typing import Any

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import Read
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, dense, expert_sizes, ffn
from seamline.models.indexers import token_indexer
from seamline.models.layers import layer_is, mla, pre_norm, rms_norm, window_of
from seamline.models.registry import family

SHAPE = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@family("Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration")
def dots3(c: Config) -> Decoder:
    c = c.with_defaults(
        **SIGMOID_ROUTING, n_shared_experts=1, first_k_dense_replace=1, sliding_window=512, rope_theta=8e7
    )
    c = c.with_defaults(**expert_sizes(256, 1536), shared_expert_intermediate_size=1536, q_lora_rank=1024)
    c.require("attention_gate_type", "headwise")
    c.require("swa_attention_gate_type", "headwise")
    hidden, norm, window = c.size("hidden_size"), rms_norm(c, eps=1e-5), window_of(c)
    rescaled, any_slide = c.flag("apply_mla_qkv_lora_rescale", default=True), c.flag("use_sliding_window", default=True)

    def latent_norm(at: Weights, width: int) -> Read:
        return replace(norm(at), scale=(hidden / width) ** 0.5 if rescaled else 1.0)

    def sliding_shape(i: int) -> Config:
        listed = c.section("per_layer_config").section(*(f"{i:0{digits}}" for digits in (1, 2, 3)))
        if c.has("per_layer_config"):
            return c.replace(**{key: listed.size(key, default=c.size(key)) for key in SHAPE})
        rotary = c.size("swa_head_dim", default=256) - c.size("swa_qk_nope_head_dim")
        return c.replace(**{key: c.with_defaults(swa_qk_rope_head_dim=rotary).size(f"swa_{key}") for key in SHAPE})

    def attention(own: Config, at: Weights, **options: Any) -> Block:
        gate = OutputGate(Direct(at / "self_attn.g_proj"), per_head=True)
        rotary_norm = norm(at / "self_attn.k_rope_only_layernorm")
        return mla(own, at, norm=latent_norm, rotary_norm=rotary_norm, gate=gate, **options)

    def sliding(i: int, at: Weights) -> Block:
        own = sliding_shape(i)
        if not c.has("rope_parameters", "rope_scaling"):  # either then speaks for these layers too
            own = own.replace(rope_theta=c.number("swa_rope_theta", default=5e4))
        return attention(own.for_rope_of("sliding_attention"), at, window=window)

    def slides(i: int) -> bool:
        return layer_is(c, i, "sliding_attention", "indexed_attention", unlisted=any_slide and i >= 2 and i % 4 != 1)

    def full(i: int, at: Weights) -> Block:
        indexed = layer_is(c, i, "indexed_attention", unlisted=False)
        sparse = c.flag("use_dsa", default=indexed or not c.has("per_layer_config"))
        own = c.for_rope_of("indexed_attention" if sparse else "full_attention")
        return attention(own, at, indexer=token_indexer(own, at) if sparse else None)

    def layer(i: int, at: Weights) -> list[Stage]:
        return pre_norm(at, norm, (sliding if slides(i) else full)(i, at), *ffn(c, i, at / "mlp"))

    def draft(at: Weights) -> list[Stage]:
        like = next(filter(slides, range(c.stored_layers)), c.stored_layers)
        return pre_norm(at, norm, sliding(like, at), dense(c, at / "mlp"))

    return Decoder(c, layer, norm, next_n=next_n(c, norm, draft, own_embedding=Weights("mtp.embed_tokens")))
