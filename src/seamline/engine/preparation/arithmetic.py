"""How the ranks multiply, where that depends on the hardware.

All ranks of an engine use one arithmetic. Otherwise the bits would depend on which host holds a shard, and ranks that
repeat each other's work could disagree, even on which experts a row goes to.
"""

import logging
from collections.abc import Mapping, Sequence

from seamline.engine.settings import Settings
from seamline.errors import InputError

logger = logging.getLogger("seamline")

BFLOAT16_DOT = "bfloat16-dot"  # rounds the matmuls' inputs to bfloat16, for twice the products an instruction
FLOAT32_FMA = "float32-fma"  # widens the weights instead. Every CPU can, and all get the same bits


def arithmetics_of(settings: Settings, capability: int) -> list[str]:
    """Those that one device can do under resolved settings, the fastest first. `capability` is an NVIDIA card's."""
    if settings.kernels == "cpu":
        return [BFLOAT16_DOT, FLOAT32_FMA] if settings.dtype == "bfloat16" and _has_bfloat16_dots() else [FLOAT32_FMA]
    if settings.exact and capability:  # each generation of tensor cores adds a tile's products in its own way
        return [f"{settings.kernels}-sm{capability}"]
    return [settings.kernels]


def shared_arithmetics(offers: Mapping[str, Sequence[str]]) -> list[str]:
    """Those that all can do, the fastest first. Each key names a host or a device."""
    first, *others = offers.values()
    shared = [name for name in first if all(name in other for other in others)]
    if not shared:
        each = "; ".join(f"{names[0]} on {who}" for who, names in offers.items())
        raise InputError(
            f"--exact needs one arithmetic on all ranks, and they have {each}. "
            "Use GPUs of one generation, or leave out --exact."
        )
    if any(names[0] != shared[0] for names in offers.values()):
        slower = " and ".join(who for who, names in offers.items() if names[0] == shared[0])
        logger.warning("All ranks compute in %s, which is the fastest arithmetic on %s.", shared[0], slower)
    return shared


def _has_bfloat16_dots() -> bool:
    from seamline import _native  # other kernels do without C++

    return "avx512_bf16" in _native.instruction_sets()
