"""The stored plans in stored/, which pin each rank's sequence of collectives. `make stored-plans` rewrites them."""

from pathlib import Path

from seamline.advice.command_line import plan_flags
from seamline.planning.declarations import Collective
from seamline.planning.sweep import Setup
from tests.planning.families import decoder_of

FOLDER = Path(__file__).with_name("stored")
DP_CP = {"attn_dp_size": 2, "attn_cp_size": 2, "enable_prefill_cp": True}
STORED = {
    "llama_biased": Setup.from_flags(tp_size=2, pp_size=2, enable_layernorm_sp=True),
    "granite_moe": Setup.from_flags(tp_size=8, moe_dp_size=2, gather_dtype="fp4", **DP_CP),
    "qwen2_moe": Setup.from_flags(tp_size=4, attn_dp_size=4, dwdp_size=2, shared_experts_tp_size=1),
    "qwen3_moe": Setup.from_flags(tp_size=4, ep_size=4, moe_a2a_backend="alltoall", **DP_CP),
    "deepseek_v3": Setup.from_flags(tp_size=8, moe_dp_size=2, enable_attn_tp_input_scattered=True, **DP_CP),
    "longcat_flash": Setup.from_flags(
        tp_size=6, attn_dp_size=3, ep_size=3, moe_a2a_backend="alltoall", moe_dense_tp_size=3
    ),
    "falcon_h1": Setup.from_flags(tp_size=4, attn_cp_size=2, enable_prefill_cp=True),
    "hunyuan_v4": Setup.from_flags(tp_size=2, pp_size=2, attn_cp_size=2, enable_prefill_cp=True),
    "nemotron_h_latent": Setup.from_flags(tp_size=2),
}


def listing(family):
    """One line for each collective, in order. A rank's sequence is the lines that name it."""
    layout, numerics = STORED[family]
    plan, size = decoder_of(family).plan(layout, numerics), layout.tp_size
    lines = [" ".join([family, *plan_flags(layout, numerics)])]
    for batch in layout.batches:
        lines += ["", f"{batch.value} batch"]
        for part, stage, instruction in plan.instructions_by_part(batch):
            for exchange in stage.exchanges(instruction):
                parts = (part, part + 1) if exchange.collective is Collective.SEND else (part,)
                groups = " ".join(
                    f"[{' '.join(str(each * size + rank) for each in parts for rank in group)}]"
                    for group in dict.fromkeys(map(exchange.group.of, range(size)))
                )
                wire = f"{exchange.wire.width} {exchange.wire.dtype}"
                where = f"{stage.declaration.name:<24} {exchange.collective.value:<15}"
                lines.append(f"{where} {exchange.name:<24} {wire:<14} {groups}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for name in STORED:
        (FOLDER / f"{name}.txt").write_text(listing(name))
