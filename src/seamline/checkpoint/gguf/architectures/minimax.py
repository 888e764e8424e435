"""MiniMax-M2 and M3."""

from seamline.checkpoint.gguf.architectures.attention import read_attention
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import less_one


@architecture("minimax-m2", "MiniMaxM2ForCausalLM")
def minimax_m2(model: Translation) -> None:
    read_attention(model)
    read_experts(model, gating=SIGMOID, renormalize=True)


@architecture("minimax-m3", "MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration")
def minimax_m3(model: Translation) -> None:
    """The file does not keep the slope and the limit of SwiGLU. The family's defaults are those of llama.cpp."""
    minimax_m2(model)
    model.copy(
        index_n_heads="attention.indexer.head_count",
        index_head_dim="attention.indexer.key_length",
        index_topk_blocks="attention.indexer.top_k",
        index_block_size="attention.indexer.block_size",
        index_local_blocks="attention.indexer.local_blocks",
    )
    model.keys.ignore("attention.indexer.types")
    is_sparse = model.layers_with("indexer.q_proj.weight")
    model.set(
        layer_types=["indexed_attention" if each else "full_attention" for each in is_sparse],
        dense_intermediate_size=model.config["intermediate_size"],
    )
    model.undo(r".*norm\.weight", less_one)
    for module in ("q_proj", "k_proj", "q_norm", "k_norm"):
        model.layer_names[f"indexer.{module}"] = f"self_attn.indexer.{module}"
