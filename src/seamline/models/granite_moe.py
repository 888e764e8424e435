"""GraniteMoe: Llama's attention with routed experts, and a multiplier on the embedding, scores, updates and logits."""

from seamline.blocks.block import Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.rules import Add
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.models.experts import routed
from seamline.models.layers import gqa, rms_norm
from seamline.models.registry import family

SPELLING = WeightNameMap(
    [
        (r"\.input_linear\.", ".gate_up_proj."),
        (r"\.output_linear\.", ".down_proj."),
        (r"\.router(\.layer)?\.", ".gate."),
    ]
)


@family("GraniteMoeForCausalLM")
def granite_moe(c: Config) -> Decoder:
    c = c.with_defaults(num_experts_per_tok=2, norm_topk_prob=True)
    c.require("shared_expert_intermediate_size", 0)
    norm = rms_norm(c)
    embedding, scores, update = (
        c.number(f"{name}_multiplier", default=1.0) for name in ("embedding", "attention", "residual")
    )

    def layer(i: int, at: Weights) -> list[Stage]:
        return [
            Stage(norm(at / "input_layernorm"), gqa(c, at, scale=scores), update=Add(update)),
            Stage(norm(at / "post_attention_layernorm"), routed(c, at / "mlp"), update=Add(update)),
        ]

    if (divisor := c.number("logits_scaling", default=1.0)) == 0:
        raise CheckpointError("The config's logits_scaling is 0, and logits are divided by it. Correct config.json.")
    return Decoder(c, layer, norm, embedding=Add(embedding), logit_scale=1 / divisor, name_map=SPELLING)
