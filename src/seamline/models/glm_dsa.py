"""GLM-5.2: DeepSeek-V3's layers with sparse attention (DSA). Most layers reuse the indices of an earlier one."""

from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, ffn, moe_ffn
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import INDEXED, layer_type, mla, pre_norm, rms_norm
from seamline.models.registry import family


@family("GlmMoeDsaForCausalLM")
def glm_moe_dsa(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        q_lora_rank=2048,
        first_k_dense_replace=3,
        n_routed_experts=256,
        moe_intermediate_size=2048,
        n_shared_experts=1,
        routed_scaling_factor=2.5,
        **SIGMOID_ROUTING,
    )
    norm = rms_norm(config)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        layer_type(config, i, (INDEXED,), default=INDEXED)  # refuses any other
        attention = mla(config, at, indexer=token_indexer(config, at), reuses_indices=reuses_indices(config, i))
        return pre_norm(at, norm, attention, *ffn(config, i, at / "mlp"))

    def draft_layer(at: WeightPath) -> list[Stage]:
        attention = mla(config, at, indexer=token_indexer(config, at))
        return pre_norm(at, norm, attention, *moe_ffn(config, at / "mlp"))

    return Decoder(config, layer, norm, next_n=next_n(config, norm, draft_layer))
