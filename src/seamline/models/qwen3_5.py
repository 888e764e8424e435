"""Qwen3.5: gated delta nets, and gated attention in every fourth layer. Intern-S2-Mobius shares banks of experts."""

from dataclasses import replace

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Fused
from seamline.models.delta_nets import gated_delta_net, gated_delta_spelling
from seamline.models.drafts import MTP, next_n
from seamline.models.experts import expert_sizes
from seamline.models.layers import gqa, layer_is, pre_norm, rms_norm
from seamline.models.qwen import qwen_ffn, sight_of
from seamline.models.registry import family

DRAFT_RENAMES = [
    (rf"^mtp\.{theirs}\.", f"{MTP}.{ours}.")
    for theirs, ours in (
        ("fc", "eh_proj"),
        ("pre_fc_norm_embedding", "enorm"),
        ("pre_fc_norm_hidden", "hnorm"),
        ("norm", "shared_head.norm"),
    )
]


@family("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
def qwen3_5(c: Config) -> Decoder:
    return _qwen3_5(c.with_defaults(num_key_value_heads=4), banks=None)


@family("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")
def qwen3_5_moe(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=2, **expert_sizes(256, 512), shared_expert_intermediate_size=512)
    return _qwen3_5(c, banks=None)


@family("InternS2MobiusForConditionalGeneration")
def intern_s2_mobius(c: Config) -> Decoder:
    return _qwen3_5(c, banks=c.size("num_blocks", default=4))


def _qwen3_5(c: Config, banks: int | None) -> Decoder:
    c = c.with_defaults(head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True)
    c.require("attn_output_gate", True)
    c.require("output_gate_type", "silu", "swish")
    norm, interval = rms_norm(c, offset=1.0), c.size("full_attention_interval", default=4)
    rope, features = sight_of(c, (11, 11, 10))

    def attention(at: Weights) -> Block:
        return gqa(c, at, rope=rope, qk_norm=norm, gate=OutputGate(Direct(at / "self_attn.g_proj")))

    def layer(i: int, at: Weights) -> list[Stage]:
        mixer = (
            gated_delta_net(c, at, rms_norm(c), gate="silu")
            if layer_is(c, i, "linear_attention", unlisted=(i + 1) % interval > 0)
            else attention(at)
        )
        bank = Weights("model") / "meta_mlp" / (i % banks) if banks else None
        return pre_norm(at, norm, mixer, *qwen_ffn(c, i, at / "mlp", bank))

    # Attention's q_proj holds each head's query and then its gate. It is split before the delta nets' own appear.
    c.require("attention_bias", False)
    gated_queries = Fused("q_proj", {"q_proj": 1, "g_proj": 1}, turns=c.size("num_attention_heads"))
    name_map = gated_delta_spelling(c)
    name_map = replace(name_map, fused=[gated_queries, *name_map.fused])

    def draft(at: Weights) -> list[Stage]:
        sizes = {key: c.size(f"mtp_{key}") for key in ("num_experts", "num_experts_per_tok") if banks}
        return pre_norm(at, norm, attention(at), *qwen_ffn(c.replace(**sizes), 0, at / "mlp"))

    own = next_n(c, norm, draft, at=MTP, renames=DRAFT_RENAMES)
    return Decoder(c, layer, norm, name_map=name_map, features=0 if banks else features, next_n=own)
