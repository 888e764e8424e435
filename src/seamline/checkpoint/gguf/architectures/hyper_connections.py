"""GLM5-Next and Hunyuan-V4, which have sparse latent attention on several residual streams."""

from seamline.checkpoint.gguf.architectures.attention import ignore_rope, read_rope
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts
from seamline.checkpoint.gguf.architectures.latent_attention import read_indexer, read_latent_attention
from seamline.checkpoint.gguf.architectures.recurrences import read_kda
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.tensor_names import HYPER_CONNECTION_NAMES
from seamline.checkpoint.gguf.translation import Translation

_POOL_NAMES = {
    "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
    "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
}


@architecture("glm5-next", "Glm5NextForConditionalGeneration")
def glm5_next(model: Translation) -> None:
    keys = model.keys
    _read_shared(model)
    ignore_rope(model)
    read_kda(model)
    model.set(linear_lower_bound=keys.unchecked("kda.gate_lower_bound"))
    model.copy(
        index_kpool="attention.indexer.kpool",
        index_kpool_always_select_tail="attention.indexer.kpool_select_tail",
        hc_sinkhorn_iters="hyper_connection.sinkhorn_iterations",
    )
    keys.require("attention.layer_norm_epsilon", 1e-6)  # the indexer's
    keys.require("swiglu_clamp_shexp", keys.unchecked("swiglu_clamp_exp"))
    model.layer_names |= _POOL_NAMES


@architecture("hy_v4", "HYV4ForCausalLM")
def hunyuan_v4(model: Translation) -> None:
    _read_shared(model)
    read_rope(model)
    model.copy(hc_magnitude="hyper_connection.magnitude")
    is_per_head = model.shape_of("attn_gate.weight")[0] == model.config["num_attention_heads"]
    model.set(
        gated_mla=model.has("attn_gate.weight"),
        gating_type="headwise" if is_per_head else "elementwise",
        learnable_sink=model.has("attn_sinks.weight"),
    )
    model.layer_names |= {"attn_gate": "self_attn.gate_proj", "attn_sinks.weight": "self_attn.sinks"}
    model.model_names |= {f"output_hc_{part}.weight": f"model.hc_head.{part}" for part in ("fn", "base", "scale")}


def _read_shared(model: Translation) -> None:
    read_latent_attention(model)
    read_indexer(model)
    read_experts(model, gating=SIGMOID)
    limits = model.keys.per_layer("swiglu_clamp_exp", model.num_blocks, default=0.0)
    model.set(swiglu_limit=model.keys.uniform("swiglu_clamp_exp", limits))
    model.copy(hc_mult="hyper_connection.count", hc_eps="hyper_connection.epsilon")
    model.layer_names |= HYPER_CONNECTION_NAMES
