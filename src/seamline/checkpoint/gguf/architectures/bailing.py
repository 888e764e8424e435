"""Bailing (Ling) in its three versions, and Sarvam's MoE, which is converted as the second."""

from seamline.checkpoint.gguf.architectures.attention import read_attention, read_rope
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts, read_swiglu_limits
from seamline.checkpoint.gguf.architectures.latent_attention import read_latent_attention
from seamline.checkpoint.gguf.architectures.recurrences import read_kda
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation

_DRAFT_NAMES = {"layer_output_norm": "shared_head.norm"}


@architecture("bailingmoe", "BailingMoeForCausalLM")
def bailing(model: Translation) -> None:
    read_attention(model, permuted=True)
    read_experts(model)
    model.set(use_bias=model.has("attn_output.bias"))


@architecture("bailingmoe2", "BailingMoeV2ForCausalLM", "SarvamMoEForCausalLM")
def bailing_v2(model: Translation) -> None:
    read_attention(model)
    read_experts(model, gating=SIGMOID)
    model.set(use_qk_norm=model.has("attn_q_norm.weight"), use_bias=model.has("attn_output.bias"))
    model.layer_names |= _DRAFT_NAMES


@architecture("bailingmoe3", "BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
def bailing_v3(model: Translation) -> None:
    """Both of KDA's gates have full rank, under the names that other architectures give to their first halves."""
    read_latent_attention(model)
    read_rope(model)
    read_kda(model)
    model.copy(kda_safe_gate="kda.safe_gate", kda_lower_bound="kda.gate_lower_bound")
    read_experts(model, gating=SIGMOID)
    read_swiglu_limits(model)
    model.layer_names |= _DRAFT_NAMES | {"ssm_f_a": "self_attn.f_proj", "ssm_g_a": "self_attn.g_proj"}
