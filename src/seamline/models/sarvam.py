"""Sarvam: Bailing V2's layers in the MoE model, and DeepSeek-V3's in the MLA model. Both use Bailing's names."""

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.bailing import ALIASES, RENAMES, bailing_v2
from seamline.models.deepseek import deepseek_decoder
from seamline.models.experts import SIGMOID_ROUTING
from seamline.models.registry import family

DEFAULTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    **SIGMOID_ROUTING,
}


@family("SarvamMoEForCausalLM", aliases=ALIASES, saved_as=("Glm4MoeForCausalLM", "sarvam_moe"))
def sarvam_moe(config: Config) -> Decoder:
    config = config.with_defaults(
        **DEFAULTS,
        head_dim=64,
        num_key_value_heads=4,
        use_qk_norm=True,
        rope_theta=8e6,
        moe_intermediate_size=1024,
        use_routing_bias=True,
    )
    return bailing_v2(config)


@family("SarvamMLAForCausalLM", aliases=ALIASES, saved_as=("DeepseekV3ForCausalLM", "sarvam_mla"))
def sarvam_mla(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS, moe_intermediate_size=2048)
    return deepseek_decoder(config, WeightNameMap(RENAMES))
