"""GLM-5.2: DeepSeek-V3's layers with sparse attention (DSA). Most layers reuse the indices of an earlier one."""

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import V3_ROUTING, expert_sizes, ffn, sparse
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import layer_kind, mla, pre_norm, rms_norm
from seamline.models.registry import family


@family("GlmMoeDsaForCausalLM")
def glm_moe_dsa(c: Config) -> Decoder:
    c = c.with_defaults(**V3_ROUTING, **expert_sizes(256, 2048), q_lora_rank=2048, first_k_dense_replace=3)
    norm = rms_norm(c, eps=1e-5)

    def layer(i: int, at: Weights) -> list[Stage]:
        layer_kind(c, i, "indexed_attention")
        attention = mla(c, at, indexer=token_indexer(c, at), reuses_indices=reuses_indices(c, i))
        return pre_norm(at, norm, attention, *ffn(c, i, at / "mlp"))

    def draft(at: Weights) -> list[Stage]:
        return pre_norm(at, norm, mla(c, at, indexer=token_indexer(c, at)), *sparse(c, at / "mlp"))

    return Decoder(c, layer, norm, next_n=next_n(c, norm, draft))
