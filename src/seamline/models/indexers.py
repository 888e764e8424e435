"""The indexer of DeepSeek's sparse attention (DSA), and which layers run one. `at` is the layer."""

from dataclasses import replace
from typing import Any

from seamline.blocks.block import WeightPath
from seamline.blocks.indexer import TokenIndexer
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Selection


def token_indexer(config: Config, at: WeightPath, **options: Any) -> TokenIndexer:
    """`options` are fields of `TokenIndexer`, and replace what the config says."""
    interleaved = config.flag("indexer_rope_interleave", default=True)
    rope = Rope.read(config, config.size("qk_rope_head_dim", minimum=0), interleaved=interleaved)
    num_heads = config.size("index_n_heads")
    head_width = config.size("index_head_dim")
    selection = Selection(config.size("index_topk"))
    indexer = TokenIndexer(at / "self_attn.indexer", num_heads, head_width, selection, rope)
    return replace(indexer, **options)


def reuses_indices(config: Config, i: int) -> bool:
    """Whether layer i attends to the tokens that an earlier layer chose, and runs no indexer of its own."""
    if config.is_text("index_topk_pattern"):  # a letter for each layer
        config = config.replace(index_topk_pattern=list(config.text("index_topk_pattern")))
    for key in ("indexer_types", "index_topk_pattern"):
        if config.has(key):
            indexer_type = config.of_layer(i, key).choice(key, ("full", "shared", "F", "S"))
            return indexer_type in ("shared", "S")

    # The first `offset` layers all run their indexers, and after them one in every `interval`.
    offset = config.size("index_skip_topk_offset", default=2, minimum=0)
    interval = config.size("index_topk_freq", default=1)
    return i >= offset and (i - offset + 1) % interval != 0
