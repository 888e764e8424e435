"""Kimi Delta Attention (KDA) and Mamba-2, and what every recurrence stores alike."""

from typing import NamedTuple

from seamline.checkpoint.gguf.tensor_names import DELTA_NET_NAMES
from seamline.checkpoint.gguf.translation import Translation
from seamline.checkpoint.gguf.views import as_convolution, log_of_decay, reshaped
from seamline.checkpoint.section import MAX_SMALL

_KDA_NAMES = DELTA_NET_NAMES | {
    "ssm_conv1d_q": "self_attn.q_conv1d",
    "ssm_conv1d_k": "self_attn.k_conv1d",
    "ssm_conv1d_v": "self_attn.v_conv1d",
    "ssm_f_a": "self_attn.f_a_proj",
    "ssm_f_b": "self_attn.f_b_proj",
    "ssm_g_a": "self_attn.g_a_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    "ssm_g": "self_attn.g_proj",
}
_MAMBA_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


class RecurrenceSizes(NamedTuple):
    heads: int
    head_width: int
    groups: int
    state_size: int
    taps: int


def recurrence_sizes(model: Translation) -> RecurrenceSizes:
    """llama.cpp keeps the number of heads where Mamba-1 has the rank of its time step."""
    keys = model.keys
    num_heads = keys.size("ssm.time_step_rank", maximum=MAX_SMALL)
    head_width = keys.size("ssm.inner_size") // num_heads
    groups, state_size = keys.size("ssm.group_count"), keys.size("ssm.state_size")
    return RecurrenceSizes(num_heads, head_width, groups, state_size, keys.size("ssm.conv_kernel"))


def restore_recurrences(model: Translation) -> None:
    model.undo(r"ssm_(a|d|norm\.weight)$", lambda weight: reshaped(weight, -1))
    model.undo(r"ssm_a$", log_of_decay)
    model.undo(r"ssm_conv1d(_[qkv])?\.weight", as_convolution)


def read_linear_layers(model: Translation) -> None:
    """Which layers are recurrent, and which attend."""
    is_linear = model.layers_with("ssm_a")
    model.set(layer_types=["linear_attention" if each else "full_attention" for each in is_linear])


def read_kda(model: Translation) -> None:
    model.copy(
        linear_num_heads="attention.head_count",
        linear_head_dim="kda.head_dim",
        linear_conv_kernel_dim="ssm.conv_kernel",
    )
    model.layer_names |= _KDA_NAMES
    read_linear_layers(model)
    restore_recurrences(model)


def read_mamba(model: Translation, module: str) -> RecurrenceSizes:
    """`module` is its name within a layer."""
    sizes = recurrence_sizes(model)
    model.set(mamba_n_groups=sizes.groups, mamba_d_conv=sizes.taps, mamba_conv_bias=model.has("ssm_conv1d.bias"))
    model.layer_names |= {theirs: f"{module}.{ours}" for theirs, ours in _MAMBA_NAMES.items()}
    restore_recurrences(model)
    return sizes
