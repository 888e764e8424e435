"""Qwen2 and Qwen3, dense and MoE, and the text model of Qwen3-VL."""

from seamline.checkpoint.gguf.architectures.attention import read_attention
from seamline.checkpoint.gguf.architectures.experts import read_dense, read_experts
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import reshaped

IMAGE_KEYS = ("rope.dimension_sections", "n_deepstack_layers")  # for text, all of M-RoPE's axes have one position


@architecture("qwen2", "Qwen2ForCausalLM")
@architecture("qwen3", "Qwen3ForCausalLM")
@architecture("qwen3vl", "Qwen3VLForConditionalGeneration")
def qwen(model: Translation) -> None:
    read_attention(model)
    read_dense(model)
    model.keys.ignore(*IMAGE_KEYS)


@architecture("qwen2moe", "Qwen2MoeForCausalLM")
def qwen2_moe(model: Translation) -> None:
    read_attention(model)
    read_qwen_experts(model, renormalize=False)
    model.set(qkv_bias=model.has("attn_q.bias"))


@architecture("qwen3moe", "Qwen3MoeForCausalLM")
@architecture("qwen3vlmoe", "Qwen3VLMoeForConditionalGeneration")
def qwen3_moe(model: Translation) -> None:
    read_attention(model)
    read_qwen_experts(model, renormalize=True)
    model.keys.ignore(*IMAGE_KEYS)


def read_qwen_experts(model: Translation, renormalize: bool) -> None:
    read_experts(model, renormalize=renormalize)
    model.undo(r"ffn_gate_inp_shexp\.", lambda weight: reshaped(weight, 1, -1))
