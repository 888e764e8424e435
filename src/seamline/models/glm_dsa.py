"""GLM-5.2: DeepSeek-V3's layers with sparse attention (DSA). Most layers reuse the indices of an earlier one."""

from dataclasses import replace
from typing import Any

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.indexer import TokenIndexer
from seamline.blocks.rope import Rope
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Selection
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, ffn, sparse
from seamline.models.layers import layer_kind, mla, pre_norm, rms_norm
from seamline.models.registry import family


@family("GlmMoeDsaForCausalLM")
def glm_moe_dsa(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, n_shared_experts=1, routed_scaling_factor=2.5, first_k_dense_replace=3)
    norm = rms_norm(c, eps=1e-5)

    def layer(i: int, at: Weights) -> list[Stage]:
        layer_kind(c, i, "indexed_attention")
        attention = mla(c, at, indexer=token_indexer(c, at), reuses_indices=reuses_indices(c, i))
        return pre_norm(at, norm, attention, *ffn(c, i, at / "mlp"))

    def draft(at: Weights) -> list[Stage]:
        return pre_norm(at, norm, mla(c, at, indexer=token_indexer(c, at)), *sparse(c, at / "mlp"))

    return Decoder(c, layer, norm, next_n=next_n(c, norm, draft))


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
