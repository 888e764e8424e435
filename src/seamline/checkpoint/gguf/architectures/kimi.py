"""Kimi-Linear and Kimi-K3."""

from seamline.checkpoint.gguf.architectures.attention import ignore_rope
from seamline.checkpoint.gguf.architectures.experts import SIGMOID, read_experts
from seamline.checkpoint.gguf.architectures.latent_attention import read_latent_attention
from seamline.checkpoint.gguf.architectures.recurrences import read_kda
from seamline.checkpoint.gguf.architectures.registry import architecture
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import Mapped, reshaped

_K3_NAMES = {
    "ffn_routed_down": "mlp.routed_expert_down_proj",
    "ffn_routed_up": "mlp.routed_expert_up_proj",
    "ffn_routed_norm": "mlp.routed_expert_norm",
    "attn_res_score": "self_attention_res_proj",
    "attn_res_ones": "self_attention_res_norm",
    "ffn_res_score": "mlp_res_proj",
    "ffn_res_ones": "mlp_res_norm",
}
_K3_MODEL_NAMES = {"output_res_score": "model.output_attn_res_proj", "output_res_ones": "model.output_attn_res_norm"}


@architecture("kimi-linear", "KimiLinearForCausalLM")
def kimi_linear(model: Translation) -> None:
    _read_mixers(model)
    read_experts(model, gating=SIGMOID, renormalize=True)


@architecture("kimi-k3", "KimiK3ForConditionalGeneration", "KimiK3LinearForCausalLM")
def kimi_k3(model: Translation) -> None:
    _read_mixers(model)
    read_experts(model, gating=SIGMOID)
    model.copy(
        attn_res_block_size="attn_res.block_size",
        routed_expert_hidden_size="expert_latent_length",
        activation_situ_beta="activation.situ_beta",
        activation_situ_linear_beta="activation.situ_linear_beta",
    )
    lower_bound = model.keys.unchecked("kda.gate_lower_bound")
    model.set(
        hidden_act="situ",
        linear_attn_config={"gate_lower_bound": lower_bound, "use_full_rank_gate": model.has("ssm_g.weight")},
        mla_use_output_gate=model.has("attn_gate.weight"),
        latent_moe_use_norm=model.has("ffn_routed_norm.weight"),
    )

    # The converter multiplies the norm and the projection that score the residual's streams. Ones replace the norm.
    for group in (model.outside, *model.layers.values()):
        for name in [name for name in group if name.endswith("_res_score.weight")]:
            group[name.replace("_score", "_ones")] = Mapped(group[name], lambda scores: scores.new_ones(scores.shape))
            group[name] = reshaped(group[name], 1, -1)
    model.layer_names |= _K3_NAMES
    model.model_names |= _K3_MODEL_NAMES


def _read_mixers(model: Translation) -> None:
    read_latent_attention(model)
    ignore_rope(model)
    read_kda(model)
