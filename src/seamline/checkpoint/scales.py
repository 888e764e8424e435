"""Which tensors of a checkpoint are scales, and to which FP8 weight each belongs."""

import re
from collections.abc import Mapping

from seamline.checkpoint.header import FP8, StoredTensor

# Seamline rounds neither activations nor the cache to FP8 by a checkpoint's scales, so it skips those.
_ACTIVATION_SCALE = re.compile(r"[._](input|activation|output|[qkv]|kv)_scale(_ub|_inv)?$")


def pair_with_scales(tensors: Mapping[str, StoredTensor]) -> dict[str, str | None]:
    """The names of the tensors that are not scales, each with the name of its scales if it is FP8 and has any."""
    scale_names = {name: _find_scales(name, tensors) for name, tensor in tensors.items() if tensor.dtype == FP8}
    weight_scales = set(scale_names.values())
    weights = [name for name in tensors if name not in weight_scales and not _ACTIVATION_SCALE.search(name)]
    return {name: scale_names.get(name) for name in weights}


def _find_scales(weight: str, tensors: Mapping[str, StoredTensor]) -> str | None:
    module = weight.removesuffix(".weight")
    # Despite the first's name, each multiplies the codes.
    for name in (f"{weight}_scale_inv", f"{weight}_scale", f"{module}.scale"):
        if name in tensors:
            return name
    return None
