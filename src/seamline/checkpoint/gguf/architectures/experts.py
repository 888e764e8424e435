"""Dense FFNs, and routed and shared experts, as most architectures have them."""

import re

from seamline.checkpoint.gguf.translation import Translation

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func

_ONE_EXPERT = re.compile(r"ffn_(?P<projection>gate|up|down)\.(?P<expert>\d+)\.weight", re.ASCII)


def read_dense(model: Translation) -> None:
    """For a model without experts."""
    model.copy(intermediate_size="feed_forward_length")
    model.keys.require("expert_count", 0)
    model.keys.require("expert_used_count", 0)


def read_experts(model: Translation, *, gating: int = SOFTMAX, renormalize: bool = False) -> None:
    """The arguments are what llama.cpp takes where the file does not say. No default of a family is left to apply."""
    keys = model.keys
    model.copy(n_routed_experts="expert_count", num_experts_per_tok="expert_used_count")
    keys.require("expert_gating_func", 0, SOFTMAX, SIGMOID)
    is_sigmoid = (keys.size("expert_gating_func", default=0, minimum=0) or gating) == SIGMOID
    has_bias = model.has("exp_probs_b.bias")
    num_groups = keys.size("expert_group_count", default=1, minimum=0) or 1
    model.set(
        scoring_func="sigmoid" if is_sigmoid else "softmax",
        topk_method="noaux_tc" if has_bias else "group_limited_greedy",
        use_routing_bias=has_bias,
        n_group=num_groups,
        topk_group=keys.size("expert_group_used_count", default=num_groups, minimum=0) or num_groups,
        norm_topk_prob=keys.flag("expert_weights_norm", default=renormalize),
        routed_scaling_factor=keys.number("expert_weights_scale", default=0.0) or 1.0,
    )

    # The tensors tell these, whichever of llama.cpp's keys and conventions an architecture follows.
    keys.ignore(
        "leading_dense_block_count",
        "moe_every_n_layers",
        "feed_forward_length",
        "expert_feed_forward_length",
        "expert_shared_feed_forward_length",
        "expert_shared_count",
    )
    expert_width = model.shape_of("ffn_down_exps.weight")[-1] or model.shape_of("ffn_down.0.weight")[-1]
    shared_width = model.shape_of("ffn_down_shexp.weight")[-1]
    model.set(
        mlp_layer_types=["sparse" if each else "dense" for each in model.layers_with("ffn_gate_inp.weight")],
        intermediate_size=model.shape_of("ffn_down.weight")[-1] or None,
        moe_intermediate_size=expert_width or None,
        shared_expert_intermediate_size=shared_width,
        n_shared_experts=1 if shared_width else 0,
    )
    _name_unstacked_experts(model)


def _name_unstacked_experts(model: Translation) -> None:
    """Files from before April 2024 have tensors for each expert."""
    for layer in model.layers.values():
        for found in filter(None, map(_ONE_EXPERT.fullmatch, layer)):
            model.layer_names[found[0]] = f"mlp.experts.{found['expert']}.{found['projection']}_proj.weight"


def read_swiglu_limits(model: Translation) -> None:
    """Each layer's, for its routed experts and for the rest. 0 stands for none."""
    model.copy(swiglu_limits="swiglu_clamp_exp", swiglu_limits_shared="swiglu_clamp_shexp")
