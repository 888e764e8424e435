"""DeepSeek-V2 and V3, and the families with their layers: latent attention, then dense FFNs or experts."""

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.models.drafts import next_n
from seamline.models.experts import V3_ROUTING, expert_sizes, ffn, sparse
from seamline.models.layers import mla, pre_norm, rms_norm
from seamline.models.registry import family


@family("DeepseekV2ForCausalLM")
def deepseek_v2(c: Config) -> Decoder:
    c.require("norm_topk_prob", False)  # its authors would then leave out the scale, and transformers would not
    return _deepseek(c.with_defaults(q_lora_rank=1536, **expert_sizes(64, 1407), n_shared_experts=2))


@family("DeepseekV3ForCausalLM")
def deepseek_v3(c: Config) -> Decoder:
    c = c.with_defaults(**V3_ROUTING, **expert_sizes(256, 2048), q_lora_rank=1536)
    return _deepseek(c.with_defaults(first_k_dense_replace=3, n_group=8, topk_group=4))


@family("Glm4MoeLiteForCausalLM")
def glm4_moe_lite(c: Config) -> Decoder:
    c = c.with_defaults(**expert_sizes(64, 1536), q_lora_rank=768, routed_scaling_factor=1.8, rms_norm_eps=1e-5)
    return _deepseek(c.with_defaults(**V3_ROUTING, first_k_dense_replace=1))


@family("SarvamMLAForCausalLM")
def sarvam_mla(c: Config) -> Decoder:
    return _deepseek(c.with_defaults(**V3_ROUTING, **expert_sizes(128, 2048), first_k_dense_replace=1))


def _deepseek(c: Config) -> Decoder:
    norm = rms_norm(c)
    draft = next_n(c, norm, lambda at: pre_norm(at, norm, mla(c, at), *sparse(c, at / "mlp")))
    return Decoder(c, lambda i, at: pre_norm(at, norm, mla(c, at), *ffn(c, i, at / "mlp")), norm, next_n=draft)
