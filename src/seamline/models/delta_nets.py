"""Gated DeltaNet and Kimi Delta Attention (KDA), read from the config. `at` is the layer."""

from seamline.blocks.block import WeightPath
from seamline.blocks.delta_net import DeltaNet
from seamline.blocks.heads import Heads
from seamline.blocks.norm import NormAt
from seamline.blocks.projections import Direct, LowRank, OutputGate, Projection
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Fused, WeightNameMap
from seamline.loading.loader import Role

# transformers' KDA keeps the forget gate in a module of its own, and its three convolutions in one.
KDA_RENAMES = [(r"\.forget_gate\.", ".")]
KDA_CONVOLUTIONS = Fused("conv1d", {"q_conv1d": 1, "k_conv1d": 1, "v_conv1d": 1})

_GATED_DELTA_NET_RENAMES = [
    (r"\.linear_attn\.", ".self_attn."),
    (r"self_attn\.in_proj_z\.", "self_attn.g_proj."),
    (r"self_attn\.in_proj_b\.", "self_attn.b_proj."),
    (r"self_attn\.in_proj_a\.", "self_attn.f_proj."),
    (r"self_attn\.norm\.", "self_attn.o_norm."),
    (r"self_attn\.out_proj\.", "self_attn.o_proj."),
]


def gated_delta_net(config: Config, at: WeightPath, norm: NormAt, gate_function: str) -> DeltaNet:
    """The delta rule with one decay for each head."""
    at = at / "self_attn"
    hidden = config.size("hidden_size")
    value_heads = config.size("linear_num_value_heads")
    key_heads = config.size("linear_num_key_heads")
    heads = Heads(value_heads, key_heads, config.size("linear_value_head_dim"))
    key_width = config.size("linear_key_head_dim")
    conv_size = config.size("linear_conv_kernel_dim", default=4)
    forget_gate = Direct(at / "f_proj", role=Role.SENSITIVE)
    output_gate = OutputGate(Direct(at / "g_proj"), gate_function)
    return DeltaNet(at, hidden, heads, key_width, conv_size, forget_gate, norm(at / "o_norm"), output_gate)


def gated_delta_net_names(config: Config) -> WeightNameMap:
    """Qwen3.5 stores q, k and v one after another. Qwen3-Next's layout has z too, and goes by key head."""
    key_heads = config.size("linear_num_key_heads")
    key_rows = key_heads * config.size("linear_key_head_dim")
    value_rows = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
    qkv = {"q_proj": key_rows, "k_proj": key_rows, "v_proj": value_rows}
    fused = [
        Fused("in_proj_qkv", qkv),
        Fused("in_proj_qkvz", qkv | {"g_proj": value_rows}, groups=key_heads),
        Fused("in_proj_ba", {"b_proj": 1, "f_proj": 1}, groups=key_heads),
        Fused("conv1d", {"q_conv1d": key_rows, "k_conv1d": key_rows, "v_conv1d": value_rows}),
    ]
    return WeightNameMap(_GATED_DELTA_NET_RENAMES, fused)


def kda_heads(config: Config) -> Heads:
    nested = config.section("linear_attn_config")
    count = nested.size("num_heads") if nested.has("num_heads") else config.size("linear_num_heads")
    width = nested.size("head_dim", default=config.size("linear_head_dim", default=128))
    return Heads(count, count, width)


def kda(
    config: Config,
    at: WeightPath,
    norm: NormAt,
    lower_bound: float | None,
    *,
    full_rank_forget_gate: bool = False,
    full_rank_output_gate: bool = False,
) -> DeltaNet:
    """The delta rule with one decay for each channel, whose logarithm may have a `lower_bound`."""
    at = at / "self_attn"
    hidden = config.size("hidden_size")
    heads = kda_heads(config)
    flat_conv_size = config.size("linear_conv_kernel_dim", "short_conv_kernel_size", default=4)
    conv_size = config.section("linear_attn_config").size("short_conv_kernel_size", default=flat_conv_size)

    def projection(name: str, full_rank: bool, role: Role) -> Projection:
        if full_rank:
            return Direct(at / f"{name}_proj", role=role)
        return LowRank(at / f"{name}_a_proj", at / f"{name}_b_proj", heads.width, role=role)

    forget_gate = projection("f", full_rank_forget_gate, Role.SENSITIVE)
    output_gate = OutputGate(projection("g", full_rank_output_gate, Role.BULK))
    output_norm = norm(at / "o_norm")
    return DeltaNet(
        at,
        hidden,
        heads,
        heads.width,
        conv_size,
        forget_gate,
        output_norm,
        output_gate,
        per_channel=True,
        floor=lower_bound,
    )
