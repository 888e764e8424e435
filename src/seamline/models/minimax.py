"""MiniMax-M2 norms all query heads together, and all key heads. M3 attends to chosen blocks, and clips its SwiGLU."""

from dataclasses import replace
from typing import Any

from seamline.blocks.attention import Attention
from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.indexer import BlockIndexer
from seamline.blocks.norm import NormAt
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Activation, Selection
from seamline.models.experts import SIGMOID_ROUTING, ffn
from seamline.models.layers import gqa, layer_is, pre_norm, rms_norm
from seamline.models.registry import family


@family("MiniMaxM2ForCausalLM")
def minimax_m2(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, head_dim=128, rope_theta=5e6, num_key_value_heads=8, n_routed_experts=256)
    norm, attention = rms_norm(c), _qk_norm(c, rms_norm(c), "per_layer")
    return Decoder(c, lambda i, at: pre_norm(at, norm, gqa(c, at, **attention), *ffn(c, i, at / "mlp")), norm)


@family(
    *("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM"),
    *("MiniMaxM3ForCausalLM", "MiniMaxM3VLForCausalLM"),
)
def minimax_m3(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, head_dim=128, rope_theta=5e6, routed_scaling_factor=2.0)
    c = c.with_defaults(num_key_value_heads=4, n_routed_experts=128)
    c = c.with_defaults(dense_intermediate_size=12288, shared_expert_intermediate_size=3072)
    if c.has("rope_parameters"):  # transformers wrote it, and saves a rotary_dim that it never reads
        c = c.replace(rotary_dim=None)
    if c.section("text_config").flag("tie_word_embeddings", default=False):  # either level can tie this family
        c = c.replace(tie_word_embeddings=True)
    c.require("hidden_act", "swigluoai", "silu")  # transformers saves the second, and means the first
    norm, sparse = rms_norm(c, offset=c.flag("use_gemma_norm", default=True)), c.section("sparse_attention_config")
    slope, limit = c.number("swiglu_alpha", default=1.702), c.number("swiglu_limit", default=7.0)
    activation = Activation(slope=slope, limit=limit, up_offset=1.0)

    def size(nested: str, flat: str, default: int, least: int = 1) -> int:
        return sparse.size(
            f"sparse_{nested}", default=c.size(f"index_{flat}", default=default, least=least), least=least
        )

    def indexer(i: int, attention: Attention) -> BlockIndexer | None:
        own = sparse.of_layer(i)
        listed = own.flag("use_sparse_attention", default=True) and own.flag("sparse_attention_freq", default=False)
        if not layer_is(c, i, "indexed_attention", unlisted=listed):
            return None
        own.require("sparse_score_type", "max")
        own.require("sparse_init_block", 0)
        own.require("sparse_disable_index_value", 1)
        own.require("sparse_num_index_heads", attention.heads.groups)
        c.require("index_n_heads", attention.heads.groups)
        blocks, local = size("topk_blocks", "topk_blocks", 16), size("local_block", "local_blocks", 1, least=0)
        selection, width = (
            Selection(blocks, size("block_size", "block_size", 128), local),
            size("index_dim", "head_dim", 128),
        )
        return BlockIndexer(attention.at / "indexer", attention.heads.groups, width, selection, attention.rope, norm)

    def layer(i: int, at: Weights) -> list[Stage]:
        attention = gqa(c, at, **_qk_norm(c, norm, "per_head"))
        return pre_norm(at, norm, replace(attention, indexer=indexer(i, attention)), *ffn(c, i, at / "mlp", activation))

    return Decoder(c, layer, norm, name_map=WeightNameMap([(r"\.index_(?=[qk]_)", ".indexer.")]))


def _qk_norm(c: Config, norm: NormAt, usual: str) -> dict[str, Any]:
    spans = c.choice("qk_norm_type", ("per_layer", "per_head"), default=usual) == "per_layer"
    return {"qk_norm": norm, "norm_spans_heads": spans} if c.flag("use_qk_norm", default=True) else {}
