"""GraniteMoe: Llama's attention with routed experts, and a multiplier on the embedding, scores, updates and logits."""

from seamline.blocks.block import WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.rules import AddOutput
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.models.experts import routed_experts
from seamline.models.layers import gqa, rms_norm
from seamline.models.registry import family

NAME_MAP = WeightNameMap(
    [
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.input_linear\.", ".gate_up_proj."),
        (r"\.output_linear\.", ".down_proj."),
        (r"\.router(\.layer)?\.", ".gate."),
    ]
)


@family("GraniteMoeForCausalLM")
def granite_moe(config: Config) -> Decoder:
    config = config.with_defaults(num_experts_per_tok=2, norm_topk_prob=True)
    config.require("shared_intermediate_size", 0)
    norm = rms_norm(config)
    embedding_scale = config.number("embedding_multiplier", default=1.0)
    score_scale = config.number("attention_multiplier", default=1.0)
    update = AddOutput(config.number("residual_multiplier", default=1.0))
    logit_divisor = config.number("logits_scaling", default=1.0)
    if logit_divisor == 0:
        raise CheckpointError("The config's logits_scaling is 0, and logits are divided by it. Correct config.json.")

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return [
            Stage(norm(at / "input_layernorm"), gqa(config, at, scale=score_scale), update=update),
            Stage(norm(at / "post_attention_layernorm"), routed_experts(config, at / "mlp"), update=update),
        ]

    return Decoder(
        config, layer, norm, embedding=AddOutput(embedding_scale), logit_scale=1 / logit_divisor, name_map=NAME_MAP
    )
