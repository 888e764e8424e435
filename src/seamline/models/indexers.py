"""Sparse attention's indexer (DSA), and which layers run one, read from the config. `at` is the layer."""

from dataclasses import replace
from typing import Any

from seamline.blocks.block import Weights
from seamline.blocks.indexer import TokenIndexer
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Selection


def token_indexer(c: Config, at: Weights, **options: Any) -> TokenIndexer:
    rope = Rope.read(
        c, c.size("qk_rope_head_dim", least=0), interleaved=c.flag("indexer_rope_interleave", default=True)
    )
    heads, width, selection = c.size("index_n_heads"), c.size("index_head_dim"), Selection(c.size("index_topk"))
    return replace(TokenIndexer(at / "self_attn.indexer", heads, width, selection, rope), **options)


def reuses_indices(c: Config, i: int) -> bool:
    if c.is_text("index_topk_pattern"):
        c = c.replace(index_topk_pattern=list(c.text("index_topk_pattern")))
    if key := next(filter(c.has, ("indexer_types", "index_topk_pattern")), None):
        reuses = c.of_layer(i).choice(key, ("full", "shared", "F", "S")) in ("shared", "S")
    else:
        offset, every = c.size("index_skip_topk_offset", default=2, least=0), c.size("index_topk_freq", default=1)
        reuses = max(i - offset + 1, 0) % every > 0
    return reuses
