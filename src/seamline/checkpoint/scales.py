"""The scales of FP8 weights, and those of activations and of the cache, which Seamline does not round to FP8."""

import re
from collections.abc import Mapping

from seamline.checkpoint.header import FP8, Stored

_OF_ACTIVATIONS = re.compile(r"[._](input|activation|output|[qkv]|kv)_scale(_ub|_inv)?$")


def paired(tensors: Mapping[str, Stored]) -> dict[str, str | None]:
    """The tensors that are more than scales, each with the name of its scales if it is FP8 and has any."""
    coded = [name for name, stored in tensors.items() if stored.dtype == FP8]
    scales = {name: next(filter(tensors.__contains__, _scale_names(name)), None) for name in coded}
    taken = set(scales.values())
    return {name: scales.get(name) for name in tensors if name not in taken and not _OF_ACTIVATIONS.search(name)}


def _scale_names(weight: str) -> tuple[str, ...]:
    """Despite the first's name, each multiplies the codes."""
    return f"{weight}_scale_inv", f"{weight}_scale", f"{weight.removesuffix('.weight')}.scale"
