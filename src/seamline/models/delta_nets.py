"""The two usual kinds of delta net, read from the config. `at` is the layer."""

from seamline.blocks.block import Weights
from seamline.blocks.delta_net import DeltaNet
from seamline.blocks.heads import Heads
from seamline.blocks.norm import NormAt
from seamline.blocks.projections import Direct, LowRank, OutputGate, Projection
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Fused, WeightNameMap
from seamline.loading.loader import Role

KDA_CONVOLUTIONS = Fused("conv1d", {"q_conv1d": 1, "k_conv1d": 1, "v_conv1d": 1})


def gated_delta_net(c: Config, at: Weights, norm: NormAt, gate: str) -> DeltaNet:
    at, hidden = at / "self_attn", c.size("hidden_size")
    heads = Heads(c.size("linear_num_value_heads"), c.size("linear_num_key_heads"), c.size("linear_value_head_dim"))
    key_width, taps = c.size("linear_key_head_dim"), c.size("linear_conv_kernel_dim", default=4)
    forget, output_gate = Direct(at / "f_proj", role=Role.SENSITIVE), OutputGate(Direct(at / "g_proj"), gate)
    return DeltaNet(at, hidden, heads, key_width, taps, forget, norm(at / "o_norm"), output_gate)


def gated_delta_spelling(c: Config) -> WeightNameMap:
    """Qwen3.5 stores q, k and v one after another. Qwen3-Next's layout has z too, and goes by key head."""
    groups = c.size("linear_num_key_heads")
    keys, values = (
        groups * c.size("linear_key_head_dim"),
        c.size("linear_num_value_heads") * c.size("linear_value_head_dim"),
    )
    projections = {"q_proj": keys, "k_proj": keys, "v_proj": values}
    names = {
        "in_proj_z": "g_proj",
        "in_proj_b": "b_proj",
        "in_proj_a": "f_proj",
        "norm": "o_norm",
        "out_proj": "o_proj",
    }
    return WeightNameMap(
        [(rf"self_attn\.{old}\.", f"self_attn.{new}.") for old, new in names.items()],
        [
            Fused("in_proj_qkv", projections),
            Fused("in_proj_qkvz", projections | {"g_proj": values}, turns=groups),
            Fused("in_proj_ba", {"b_proj": 1, "f_proj": 1}, turns=groups),
            Fused("conv1d", {"q_conv1d": keys, "k_conv1d": keys, "v_conv1d": values}),
        ],
    )


def kda_heads(c: Config) -> Heads:
    own = c.section("linear_attn_config")
    count = own.size("num_heads") if own.has("num_heads") else c.size("linear_num_heads")
    return Heads(count, count, own.size("head_dim", default=c.size("linear_head_dim", default=128)))


def kda(c: Config, at: Weights, norm: NormAt, floor: float | None, full_rank: tuple[str, ...] = ()) -> DeltaNet:
    """The forget gate (f) and the output's gate (g) pass through a bottleneck, unless `full_rank` names them."""
    at, heads = at / "self_attn", kda_heads(c)
    taps = c.size("linear_conv_kernel_dim", "short_conv_kernel_size", default=4)
    taps = c.section("linear_attn_config").size("short_conv_kernel_size", default=taps)

    def projection(name: str, role: Role) -> Projection:
        if name in full_rank:
            return Direct(at / f"{name}_proj", role=role)
        return LowRank(at / f"{name}_a_proj", at / f"{name}_b_proj", heads.width, role=role)

    hidden, forget, gate = (
        c.size("hidden_size"),
        projection("f", Role.SENSITIVE),
        OutputGate(projection("g", Role.BULK)),
    )
    return DeltaNet(at, hidden, heads, heads.width, taps, forget, norm(at / "o_norm"), gate, True, floor)
