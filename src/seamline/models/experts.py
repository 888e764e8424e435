"""A layer's FFN, dense or of routed and shared experts, read from the config. `at` is the layer's `mlp`."""

from collections.abc import Sequence

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Late, Stage
from seamline.blocks.mlp import MLP, SWIGLU, SharedExpert, Widening
from seamline.blocks.moe import MoE
from seamline.blocks.router import Router
from seamline.blocks.rules import ReadAside, ReadRule, SetAside, UpdateRule
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Activation, Routing

# DeepSeek-V3's, which most later families follow: sigmoid scores, a bias that steers the choice, weights that sum to 1.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}


def ffn(config: Config, i: int, at: WeightPath, activation: Activation = SWIGLU) -> list[Block]:
    """Layer i's FFN, dense or MoE as the config says, as the blocks whose outputs are summed."""
    if is_moe_layer(config, i):
        return moe_ffn(config, at, activation)
    return [dense(config, at, activation)]


def moe_ffn(config: Config, at: WeightPath, activation: Activation = SWIGLU) -> list[Block]:
    return [routed_experts(config, at, activation), *shared_experts(config, at, activation)]


def ffn_with_limits(config: Config, i: int, at: WeightPath) -> list[Block]:
    """Each layer has one SwiGLU limit for its routed experts, and one for the rest. They clamp after the SiLU."""
    limits = config.of_layer(i, "swiglu_limits", "swiglu_limits_shared")
    routed_activation = clamped_swiglu(limits, "swiglu_limits", after_silu=True)
    shared_activation = clamped_swiglu(limits, "swiglu_limits_shared", after_silu=True)
    if not is_moe_layer(config, i):
        return [dense(config, at, shared_activation)]
    return [routed_experts(config, at, routed_activation), *shared_experts(config, at, shared_activation)]


def is_moe_layer(config: Config, i: int) -> bool:
    """Configs say it in many ways. A list of layers wins over a rule."""
    if config.has("mlp_layer_types"):
        return config.of_layer(i, "mlp_layer_types").choice("mlp_layer_types", ("dense", "sparse")) == "sparse"
    if config.is_list("moe_layers_enum"):
        return i in config.sizes("moe_layers_enum")
    if config.has("moe_layers_enum"):
        listed = [entry.strip() for entry in config.text("moe_layers_enum").split(",")]
        return str(i) in listed
    if config.is_list("moe_layer_freq"):
        return config.of_layer(i, "moe_layer_freq").flag("moe_layer_freq")
    return (
        config.size("n_routed_experts", default=0, minimum=0) > 1
        and i >= config.size("first_k_dense_replace", default=0, minimum=0)
        and i % config.size("moe_layer_freq", default=1) == 0
        and (i + 1) % config.size("decoder_sparse_step", default=1) == 0
        and i not in config.sizes("mlp_only_layers", default=())
    )


def dense(config: Config, at: WeightPath, activation: Activation = SWIGLU) -> MLP:
    width = config.size("dense_intermediate_size", "intermediate_size")
    return MLP(at, config.size("hidden_size"), width, activation)


def routed_experts(config: Config, at: WeightPath, activation: Activation = SWIGLU) -> MoE:
    width = config.size("moe_intermediate_size", "intermediate_size")
    return MoE(at, config.size("hidden_size"), width, router_of(config, at / "gate"), activation)


def shared_experts(
    config: Config, at: WeightPath, activation: Activation = SWIGLU, gate: WeightPath | None = None
) -> list[Block]:
    """All shared experts as one wide MLP, or no block if there are none."""
    expert_width = config.size(
        "shared_expert_intermediate_size", "moe_intermediate_size", "intermediate_size", minimum=0
    )
    default_count = 1 if config.has("shared_expert_intermediate_size") else 0
    width = expert_width * config.size("n_shared_experts", default=default_count, minimum=0)
    if width == 0:
        return []
    return [SharedExpert(at / "shared_experts", config.size("hidden_size"), width, activation, output_gate=gate)]


def router_of(config: Config, at: WeightPath, bias_name: str = "e_score_correction_bias") -> Router:
    method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), default="greedy")
    has_bias = config.flag("use_routing_bias", default=method == "noaux_tc")
    num_groups = 1 if method == "greedy" else config.size("n_group", default=1, minimum=0)
    is_grouped = num_groups > 1
    routing = Routing(
        config.size("num_experts_per_tok"),
        config.choice("scoring_func", ("softmax", "sigmoid"), default="softmax"),
        groups=num_groups if is_grouped else 1,
        top_groups=config.size("topk_group") if is_grouped else 1,
        group_best=2 if is_grouped and has_bias else 1,
        renormalize=config.flag("norm_topk_prob", default=False),
        scale=config.number("routed_scaling_factor", default=1.0),
    )
    bias = at / bias_name if has_bias else None
    softcap = config.number("moe_router_logit_softcapping", default=0.0)
    return Router(at, config.size("n_routed_experts"), routing, bias, softcap)


def clamped_swiglu(config: Config, key: str, *, after_silu: bool = False) -> Activation:
    """SwiGLU, with the limit that `key` gives unless that is 0."""
    limit = config.number(key, default=0.0)
    return Activation(limit=limit, limit_after=after_silu) if limit > 0 else SWIGLU


def latent_moe_stages(
    read: ReadRule,
    moe: MoE,
    shared: Sequence[Block],
    up_proj: WeightPath,
    norm: ReadRule | None = None,
    update: UpdateRule | None = None,
) -> list[Stage]:
    """Latent experts' sum must be complete before it is normed and widened, so that is a stage of its own."""
    latent_width = moe.outer
    late_shared = [Late(block, stages=1) for block in shared]  # they are as wide as the model, so they join afterwards
    return [
        Stage(read, moe, *late_shared, update=SetAside(latent_width)),
        Stage(ReadAside(latent_width, norm), Widening(up_proj, moe.hidden, latent_width), update=update),
    ]
