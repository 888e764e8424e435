"""A layer's FFN, dense or of routed and shared experts, read from the config. `at` is the layer's `mlp`."""

from collections.abc import Sequence

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Late, Stage
from seamline.blocks.mlp import MLP, SWIGLU, SharedExpert, Widening
from seamline.blocks.moe import MoE
from seamline.blocks.router import Router
from seamline.blocks.rules import Read, ReadAside, SetAside, Update
from seamline.checkpoint.config import Config
from seamline.kernels.operands import Activation, Routing

# DeepSeek-V3's, which most later families follow: sigmoid scores, a bias that steers the choice, weights that sum to 1.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
V3_ROUTING = SIGMOID_ROUTING | {"n_shared_experts": 1, "routed_scaling_factor": 2.5}


def expert_sizes(count: int, width: int) -> dict[str, int]:
    """For a family's defaults."""
    return {"n_routed_experts": count, "moe_intermediate_size": width}


def ffn(c: Config, i: int, at: Weights, activation: Activation = SWIGLU) -> list[Block]:
    return sparse(c, at, activation) if is_sparse(c, i) else [dense(c, at, activation)]


def sparse(c: Config, at: Weights, activation: Activation = SWIGLU) -> list[Block]:
    return [routed(c, at, activation), *shared_expert(c, at, activation)]


def ffn_with_limits(c: Config, i: int, at: Weights) -> list[Block]:
    """Each layer has one SwiGLU limit for its routed experts, and one for the rest. They clip after the SiLU."""
    own, rest = (clipped(c.of_layer(i), key, after=True) for key in ("swiglu_limits", "swiglu_limits_shared"))
    return [routed(c, at, own), *shared_expert(c, at, rest)] if is_sparse(c, i) else [dense(c, at, rest)]


def is_sparse(c: Config, i: int) -> bool:
    """Configs say it in many ways."""
    own = c.of_layer(i)
    if c.has("mlp_layer_types"):
        return own.choice("mlp_layer_types", ("dense", "sparse")) == "sparse"
    if c.is_list("moe_layers_enum"):
        return i in c.sizes("moe_layers_enum")
    if c.has("moe_layers_enum"):
        return str(i) in map(str.strip, c.text("moe_layers_enum").split(","))
    if c.is_list("moe_layer_freq"):
        return own.flag("moe_layer_freq")
    return (
        c.size("n_routed_experts", default=0, least=0) > 1
        and i >= c.size("first_k_dense_replace", default=0, least=0)
        and i % c.size("moe_layer_freq", default=1) == 0
        and (i + 1) % c.size("decoder_sparse_step", default=1) == 0
        and i not in c.sizes("mlp_only_layers", default=())
    )


def dense(c: Config, at: Weights, activation: Activation = SWIGLU) -> MLP:
    return MLP(at, c.size("hidden_size"), c.size("dense_intermediate_size", "intermediate_size"), activation)


def routed(c: Config, at: Weights, activation: Activation = SWIGLU) -> MoE:
    width = c.size("moe_intermediate_size", "intermediate_size")
    return MoE(at, c.size("hidden_size"), width, router_of(c, at / "gate"), activation)


def shared_expert(c: Config, at: Weights, activation: Activation = SWIGLU, gate: Weights | None = None) -> list[Block]:
    """All shared experts as one, if there are any."""
    each = c.size("shared_expert_intermediate_size", "moe_intermediate_size", "intermediate_size", least=0)
    width = each * c.size("n_shared_experts", default=int(c.has("shared_expert_intermediate_size")), least=0)
    shared = SharedExpert(at / "shared_experts", c.size("hidden_size"), width, activation, output_gate=gate)
    return [shared] if width else []


def router_of(c: Config, at: Weights, bias: str = "e_score_correction_bias") -> Router:
    method = c.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), default="greedy")
    steered = c.flag("use_routing_bias", default=method == "noaux_tc")
    groups = 1 if method == "greedy" else c.size("n_group", default=1, least=0) or 1
    routing = Routing(
        c.size("num_experts_per_tok"),
        c.choice("scoring_func", ("softmax", "sigmoid"), default="softmax"),
        groups=groups,
        top_groups=c.size("topk_group") if groups > 1 else 1,
        group_best=2 if steered and groups > 1 else 1,
        renormalize=c.flag("norm_topk_prob", default=False),
        scale=c.number("routed_scaling_factor", default=1.0),
    )
    cap = c.number("moe_router_logit_softcapping", default=0.0)
    return Router(at, c.size("n_routed_experts"), routing, at / bias if steered else None, cap)


def clipped(c: Config, key: str, *, after: bool = False) -> Activation:
    """SwiGLU, with the limit that `key` gives unless that is 0."""
    limit = c.number(key, default=0.0)
    return Activation(limit=limit, limit_after=after) if limit > 0 else SWIGLU


def latent_stages(
    read: Read,
    moe: MoE,
    shared: Sequence[Block],
    widen: Weights,
    norm: Read | None = None,
    update: Update | None = None,
) -> list[Stage]:
    """Latent experts' sum must be complete before it is normed and widened, so that is a stage of its own."""
    return [
        Stage(read, moe, *(Late(block, stages=1) for block in shared), update=SetAside(moe.outer)),
        Stage(ReadAside(moe.outer, norm), Widening(widen, moe.hidden, moe.outer), update=update),
    ]
