"""Llama: pre-norm grouped-query attention, then SwiGLU."""

from dataclasses import replace

from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.checkpoint.config import Config
from seamline.models.experts import dense
from seamline.models.layers import gqa, pre_norm, rms_norm
from seamline.models.registry import family


@family("LlamaForCausalLM")
def llama(config: Config) -> Decoder:
    norm = rms_norm(config)
    attention_bias = config.flag("attention_bias", default=False) or config.flag("bias", default=False)
    mlp_bias = config.flag("mlp_bias", default=False)

    def layer(i: int, at: WeightPath) -> list[Stage]:
        attention = gqa(config, at, qkv_bias=attention_bias, output_bias=attention_bias)
        mlp = replace(dense(config, at / "mlp"), bias=mlp_bias)
        return pre_norm(at, norm, attention, mlp)

    return Decoder(config, layer, norm)
