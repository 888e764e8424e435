"""Laguna: head count, window and rope differ by layer, a softplus gates each head, and router logits are capped."""

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.checkpoint.config import Config
from seamline.models.experts import SIGMOID_ROUTING, expert_sizes, ffn
from seamline.models.layers import gqa, layer_kind, pre_norm, rms_norm, window_of
from seamline.models.registry import family

ROPES = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
}


@family("LagunaForCausalLM")
def laguna(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, head_dim=128, first_k_dense_replace=1, sliding_window=512, gating=True)
    c = c.with_defaults(num_key_value_heads=8, **expert_sizes(256, 512), shared_expert_intermediate_size=512)
    c = c if c.has("rope_theta") else c.with_defaults(rope_parameters=ROPES)
    c.require("gating", True, "per-head", "per-element")
    norm, window = rms_norm(c), window_of(c)
    per_head = not c.is_text("gating") or c.text("gating") == "per-head"

    def layer(i: int, at: Weights) -> list[Stage]:
        kind = layer_kind(c, i, "full_attention", "sliding_attention")
        heads = c.of_layer(i).size("num_attention_heads_per_layer", "num_attention_heads")
        gate = OutputGate(Direct(at / "self_attn.g_proj"), "softplus", per_head)
        own = c.for_rope_of(kind).replace(num_attention_heads=heads)
        attention = gqa(own, at, qk_norm=norm, gate=gate, window=window if kind == "sliding_attention" else None)
        return pre_norm(at, norm, attention, *ffn(c, i, at / "mlp"))

    return Decoder(c, layer, norm)
