"""LongCat-Flash: two attentions and two dense FFNs a layer, and a MoE beside the first FFN that joins late."""

from dataclasses import replace

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Late, Stage
from seamline.blocks.mla import LATENT_EPS
from seamline.blocks.mlp import MLP
from seamline.blocks.moe import MoE
from seamline.blocks.norm import RMSNorm
from seamline.blocks.router import Router
from seamline.blocks.rules import ReadRule
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Routing
from seamline.models.drafts import MTP, next_n
from seamline.models.layers import mla, pre_norm, rms_norm
from seamline.models.registry import family

ALIASES = {
    "ffn_hidden_size": "intermediate_size",
    "expert_ffn_hidden_size": "moe_intermediate_size",
    "moe_topk": "num_experts_per_tok",
}

DRAFT_RENAMES = [
    (r"(?<=norm)\.m\.", "."),
    (r"\.transformer_layer\.", "."),
    (r"^mtp\.norm\.", f"{MTP}.shared_head.norm."),
]


@family("LongcatFlashForCausalLM", aliases=ALIASES)
def longcat_flash(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        q_lora_rank=1536,
        rope_theta=1e7,
        zero_expert_num=256,
        routed_scaling_factor=6.0,
    )
    config.require("zero_expert_type", "identity")
    config.require("norm_topk_prob", False)
    hidden = config.size("hidden_size")
    norm = rms_norm(config)

    def latent_norm(at: WeightPath, width: int) -> ReadRule:
        scale_key = "mla_scale_kv_lora" if at.path.endswith("kv_a_layernorm") else "mla_scale_q_lora"
        scale = (hidden / width) ** 0.5 if config.flag(scale_key, default=True) else 1.0
        return RMSNorm(at, LATENT_EPS, scale)

    def mlp(at: WeightPath) -> Block:
        return MLP(at, hidden, config.size("ffn_hidden_size"))

    def layer(i: int, at: WeightPath) -> list[Stage]:
        attention = mla(config, at, norm=latent_norm)
        shortcut_moe = Late(_moe(config, at / "mlp"), stages=2)
        return [
            Stage(norm(at / "input_layernorm.0"), replace(attention, at=at / "self_attn.0")),
            Stage(norm(at / "post_attention_layernorm.0"), mlp(at / "mlps.0"), shortcut_moe),
            Stage(norm(at / "input_layernorm.1"), replace(attention, at=at / "self_attn.1")),
            Stage(norm(at / "post_attention_layernorm.1"), mlp(at / "mlps.1")),
        ]

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, mla(config, at, norm=latent_norm), mlp(at / "mlp"))

    if config.has("num_hidden_layers"):  # which counts attentions, in an override too
        num_layers = max(1, config.size("num_hidden_layers") // 2)
    else:
        num_layers = config.size("num_layers")
    draft = next_n(config, norm, draft_layer, at=MTP, renames=DRAFT_RENAMES)
    return Decoder(config, layer, norm, layers=num_layers, next_n=draft)


def _moe(config: Config, at: WeightPath) -> MoE:
    """The router may also choose zero-computation experts, which pass their input on."""
    num_identities = config.size("zero_expert_num", minimum=0)
    num_choices = config.size("n_routed_experts") + num_identities
    routing = Routing(config.size("num_experts_per_tok"), scale=config.number("routed_scaling_factor"))
    router = Router(at / "router.classifier", num_choices, routing, at / "router.e_score_correction_bias")
    width = config.size("expert_ffn_hidden_size")
    return MoE(at, config.size("hidden_size"), width, router, identity_experts=num_identities)
