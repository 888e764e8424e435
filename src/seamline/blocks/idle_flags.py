"""A layout flag with nothing to act on is no error, but the user is told."""

from collections.abc import Iterator, Sequence

from seamline.blocks.block import Block
from seamline.blocks.mlp import MLP, SharedExpert
from seamline.blocks.moe import MoE
from seamline.flags import spelled
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics


def idle_flags(blocks: Sequence[Block], layout: Layout, numerics: Numerics) -> list[str]:
    """One sentence for each flag that was set and changes nothing."""
    given, defaults = vars(layout) | vars(numerics), vars(Layout()) | vars(Numerics())
    reasons: dict[str, str] = {}
    for idle, reason, *names in _conditions(blocks, layout):
        for name in names:
            if idle and given[name] != defaults[name]:
                reasons.setdefault(name, reason)
    return [f"{spelled(name)} has no effect: {reason}." for name, reason in reasons.items()]


def _conditions(blocks: Sequence[Block], layout: Layout) -> Iterator[tuple[bool, str, *tuple[str, ...]]]:
    kinds = {type(block) for block in blocks}
    expert_flags = ("ep_size", "moe_dp_size", "moe_a2a_backend")
    yield MoE not in kinds, "the model has no routed experts", *expert_flags, "dwdp_size", "gather_dtype"
    yield layout.dwdp_size > 1, "--dwdp-size moves the experts' weights instead of rows", *expert_flags
    yield layout.ep_size == 1, "without --ep-size every rank holds a part of every expert", "moe_a2a_backend"
    yield MLP not in kinds, "the model has no dense FFN", "moe_dense_tp_size"
    yield SharedExpert not in kinds, "the model has no shared experts", "shared_experts_tp_size"
    yield layout.attn_cp_size == 1, "--attn-cp-size is 1", "enable_prefill_cp", "cp_strategy"
    yield Batch.CP_PREFILL not in layout.batches, "--enable-prefill-cp is not set", "cp_strategy"
    at_home = ("enable_layernorm_sp", "enable_attn_tp_input_scattered")
    yield layout.dp_group_ranks == 1, "each rank attends for its own rows alone", *at_home
    yield layout.tp_size == 1, "a part of one rank has no exchanges to overlap", "enable_two_batch_overlap"
