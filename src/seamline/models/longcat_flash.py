"""LongCat-Flash: two attentions and two dense FFNs a layer, and a MoE beside the first FFN that joins late."""

from dataclasses import replace

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Late, Stage
from seamline.blocks.mla import LATENT_EPS
from seamline.blocks.mlp import MLP
from seamline.blocks.moe import MoE
from seamline.blocks.norm import RMSNorm
from seamline.blocks.router import Router
from seamline.blocks.rules import Read
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Routing
from seamline.models.drafts import MTP, next_n
from seamline.models.layers import mla, pre_norm, rms_norm
from seamline.models.registry import family

DRAFT_RENAMES = [
    (r"(?<=norm)\.m\.", "."),
    (r"\.transformer_layer\.", "."),
    (r"^mtp\.norm\.", "mtp.layers.0.shared_head.norm."),
]


@family("LongcatFlashForCausalLM")
def longcat_flash(c: Config) -> Decoder:
    c = c.with_defaults(rope_theta=1e7, q_lora_rank=1536, zero_expert_num=256)
    c.require("zero_expert_type", "identity")
    c.require("norm_topk_prob", False)
    hidden, norm = c.size("hidden_size"), rms_norm(c, eps=1e-5)
    identities = c.size("zero_expert_num", least=0)
    routing = Routing(c.size("num_experts_per_tok"), scale=c.number("routed_scaling_factor", default=6.0))

    def latent_norm(at: Weights, width: int) -> Read:
        latent = at.path.rpartition(".")[2].removesuffix("_a_layernorm")
        return RMSNorm(
            at, LATENT_EPS, (hidden / width) ** 0.5 if c.flag(f"mla_scale_{latent}_lora", default=True) else 1
        )

    def layer(i: int, at: Weights) -> list[Stage]:
        def attention(half: int) -> Stage:
            block = replace(mla(c, at, norm=latent_norm), at=at / "self_attn" / half)
            return Stage(norm(at / "input_layernorm" / half), block)

        def dense(half: int, *beside: Late) -> Stage:
            block = MLP(at / "mlps" / half, hidden, c.size("ffn_hidden_size"))
            return Stage(norm(at / "post_attention_layernorm" / half), block, *beside)

        experts, bias = c.size("n_routed_experts") + identities, at / "mlp.router.e_score_correction_bias"
        router = Router(at / "mlp.router.classifier", experts, routing, bias)
        width = c.size("expert_ffn_hidden_size")
        moe = MoE(at / "mlp", hidden, width, router, identity_experts=identities)
        return [attention(0), dense(0, Late(moe, stages=2)), attention(1), dense(1)]

    def draft(at: Weights) -> list[Stage]:
        block = MLP(at / "mlp", hidden, c.size("ffn_hidden_size"))
        return pre_norm(at, norm, mla(c, at, norm=latent_norm), block)

    # Where a config has num_hidden_layers, that counts attentions, and so it does in an override.
    layers = max(1, c.size("num_hidden_layers") // 2) if c.has("num_hidden_layers") else c.size("num_layers")
    return Decoder(c, layer, norm, layers=layers, next_n=next_n(c, norm, draft, at=MTP, renames=DRAFT_RENAMES))
