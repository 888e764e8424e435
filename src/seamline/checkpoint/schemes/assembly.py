"""Joins each quantised module's tensors into one weight."""

import re
from collections.abc import Mapping

from seamline.checkpoint.header import FP8, StoredTensor
from seamline.checkpoint.schemes.config import Scheme
from seamline.checkpoint.schemes.fp8 import Fp8Weight
from seamline.checkpoint.schemes.tiles import BLOCK
from seamline.checkpoint.weights import Plain, Weight
from seamline.kernels.formats import WHOLE

# Seamline rounds neither activations nor the cache by a checkpoint's scales, so it skips those.
_ACTIVATION_SCALE = re.compile(r"[._](input|activation|output|[qkv]|kv)_scale(_ub|_inv)?$")


def assemble(tensors: Mapping[str, StoredTensor], scheme: Scheme | None) -> dict[str, Weight]:
    """The weights, by the names that they would have in the unquantised checkpoint."""
    plain = {name: Plain(name, stored) for name, stored in tensors.items() if not _ACTIVATION_SCALE.search(name)}
    # Where the config names no block, transformers takes the usual one.
    blocks = [group.tile for group in (scheme.groups if scheme else ()) if group.tile.columns != WHOLE] or [BLOCK]
    weights: dict[str, Weight] = dict(plain)
    for name, codes in plain.items():
        if codes.stored.dtype == FP8:
            scales = _find_scales(name, plain)
            weights[name] = Fp8Weight(codes, scales, blocks)
            if scales:
                weights.pop(scales.stored_name, None)
    return weights


def _find_scales(weight: str, tensors: Mapping[str, Plain]) -> Plain | None:
    module = weight.removesuffix(".weight")
    # Despite the first's name, each multiplies the codes.
    for name in (f"{weight}_scale_inv", f"{weight}_scale", f"{module}.scale"):
        if name in tensors:
            return tensors[name]
    return None
