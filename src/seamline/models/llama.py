"""Llama: pre-norm grouped-query attention, then SwiGLU. Mistral adds a sliding window, and Mixtral routed experts."""

from dataclasses import replace

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.checkpoint.config import Config
from seamline.models.experts import dense, ffn
from seamline.models.layers import gqa, layer_is, pre_norm, rms_norm, window_of
from seamline.models.registry import family


@family("LlamaForCausalLM")
def llama(c: Config) -> Decoder:
    c = c.replace(attention_bias=c.flag("attention_bias", default=False) or c.flag("bias", default=False))
    norm, bias = rms_norm(c), c.flag("mlp_bias", default=False)
    return Decoder(c, lambda i, at: pre_norm(at, norm, gqa(c, at), replace(dense(c, at / "mlp"), bias=bias)), norm)


@family("MistralForCausalLM")
def mistral(c: Config) -> Decoder:
    return _mistral(c.with_defaults(sliding_window=4096))


@family("MixtralForCausalLM")
def mixtral(c: Config) -> Decoder:
    c = c.with_defaults(n_routed_experts=8, num_experts_per_tok=2, norm_topk_prob=True)
    return _mistral(c.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6))


def _mistral(c: Config) -> Decoder:
    c = c.with_defaults(num_key_value_heads=8)
    norm, window = rms_norm(c), window_of(c)

    def layer(i: int, at: Weights) -> list[Stage]:
        slides = layer_is(c, i, "sliding_attention", unlisted=True)
        return pre_norm(at, norm, gqa(c, at, window=window if slides else None), *ffn(c, i, at / "mlp"))

    return Decoder(c, layer, norm)
