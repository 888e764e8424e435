"""MiniMax-M2 norms all query heads together, and all key heads. M3 attends to chosen blocks, and clamps its SwiGLU."""

from dataclasses import replace

from seamline.blocks.attention import Attention
from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.indexer import BlockIndexer
from seamline.blocks.norm import NormAt
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Activation, Selection
from seamline.models.experts import SIGMOID_ROUTING, ffn
from seamline.models.layers import FULL, INDEXED, gqa, layer_type, pre_norm, rms_norm
from seamline.models.mistral import MIXTRAL_RENAMES
from seamline.models.registry import family

ALIASES = {"shared_intermediate_size": "shared_expert_intermediate_size"}

NAME_MAP = WeightNameMap(
    [
        *MIXTRAL_RENAMES,
        (r"\.mlp\.e_score_correction_bias$", ".mlp.gate.e_score_correction_bias"),
        (r"\.index_(?=[qk]_)", ".indexer."),
    ],
    skipped=[r"^(model\.)?patch_merge_mlp\."],  # of M3's vision tower
)


@family("MiniMaxM2ForCausalLM", aliases=ALIASES)
def minimax_m2(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        qk_norm_type="per_layer",
        rope_theta=5e6,
        n_routed_experts=256,
        **SIGMOID_ROUTING,
    )
    norm = rms_norm(config)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, _attention(config, at, norm), *ffn(config, i, at / "mlp"))

    return Decoder(config, layer, norm, name_map=NAME_MAP)


@family(
    "MiniMaxM3SparseForConditionalGeneration",
    "MiniMaxM3SparseForCausalLM",
    "MiniMaxM3ForCausalLM",
    "MiniMaxM3VLForCausalLM",
    aliases=ALIASES,
)
def minimax_m3(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=4,
        qk_norm_type="per_head",
        rope_theta=5e6,
        dense_intermediate_size=12288,
        n_routed_experts=128,
        shared_expert_intermediate_size=3072,
        routed_scaling_factor=2.0,
        **SIGMOID_ROUTING,
    )
    if config.has("rope_parameters"):  # transformers wrote it, and saves a rotary_dim that it never reads
        config = config.replace(rotary_dim=None)
    if config.section("text_config").flag("tie_word_embeddings", default=False):  # either level can tie this family
        config = config.replace(tie_word_embeddings=True)
    config.require("hidden_act", "swigluoai", "silu")  # transformers saves the second, and means the first
    norm = rms_norm(config, offset=1.0 if config.flag("use_gemma_norm", default=True) else 0.0)
    activation = Activation(
        slope=config.number("swiglu_alpha", default=1.702),
        limit=config.number("swiglu_limit", default=7.0),
        up_offset=1.0,
    )

    def layer(i: int, at: WeightPath) -> list[Stage]:
        attention = _attention(config, at, norm)
        attention = replace(attention, indexer=_indexer(config, i, attention, norm))
        return pre_norm(at, norm, attention, *ffn(config, i, at / "mlp", activation))

    return Decoder(config, layer, norm, name_map=NAME_MAP)


def _attention(config: Config, at: WeightPath, norm: NormAt) -> Attention:
    norm_type = config.choice("qk_norm_type", ("per_layer", "per_head"))
    if not config.flag("use_qk_norm", default=True):
        return gqa(config, at)
    return gqa(config, at, qk_norm=norm, norm_spans_heads=norm_type == "per_layer")


def _indexer(config: Config, i: int, attention: Attention, norm: NormAt) -> BlockIndexer | None:
    """None for a layer of full attention. The authors nest its settings, and transformers has them at the top."""
    nested = config.section("sparse_attention_config").of_layer(
        i, "sparse_attention_freq", "sparse_disable_index_value"
    )
    is_sparse = nested.flag("use_sparse_attention", default=True) and nested.flag(
        "sparse_attention_freq", default=False
    )
    if layer_type(config, i, (INDEXED, FULL), default=INDEXED if is_sparse else FULL) == FULL:
        return None

    num_heads = attention.heads.groups  # one for each key head
    nested.require("sparse_score_type", "max")
    nested.require("sparse_init_block", 0)
    nested.require("sparse_disable_index_value", 1)
    nested.require("sparse_num_index_heads", num_heads)
    config.require("index_n_heads", num_heads)

    def size(nested_key: str, flat_key: str, default: int, minimum: int = 1) -> int:
        flat = config.size(flat_key, default=default, minimum=minimum)
        return nested.size(nested_key, default=flat, minimum=minimum)

    num_blocks = size("sparse_topk_blocks", "index_topk_blocks", default=16)
    block_size = size("sparse_block_size", "index_block_size", default=128)
    local_blocks = size("sparse_local_block", "index_local_blocks", default=1, minimum=0)
    head_width = size("sparse_index_dim", "index_head_dim", default=128)
    selection = Selection(num_blocks, block_size, local_blocks)
    return BlockIndexer(attention.at / "indexer", num_heads, head_width, selection, attention.rope, norm)
