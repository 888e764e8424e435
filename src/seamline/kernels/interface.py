"""How a kernel is defined and called. The kernels themselves are in `definitions`.

Calling a kernel computes nothing: it binds its arguments and appends an op to a list, which is then replayed at
every step. So buffers are static, and whatever differs between steps (row counts, offsets, positions, pages) is an
int32 in memory that the op reads when it runs. Zero rows, zero heads and zero columns are ordinary.

Activations are float32. A sum that ranks will add is float32 too, or float64 in exact mode: each grain is then
computed in float32, rounded to a multiple of GRID, and added exactly, so that order cannot matter.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from seamline.kernels.program import Op

GRID = 2.0**-28
EXACT_RANGE = GRID * 2.0**53  # float64 adds multiples of GRID exactly up to here


class KernelSet:
    """The base of each family of kernels. Calls append their ops to `ops`.

    In an exact sum, a grain that is larger than `limit`, or NaN, turns the sum into NaN.
    """

    def __init__(self, ops: list[Op], limit: float) -> None:
        self.ops = ops
        self.limit = limit

    def bind(self, reference: Callable[..., None], /, *args: object, **kwargs: object) -> Op:
        """Make the op for one call. This one runs the PyTorch reference, and a backend may override it."""
        return partial(reference, self, *args, **kwargs)


SomeKernelSet = TypeVar("SomeKernelSet", bound=KernelSet)
Arguments = ParamSpec("Arguments")


def kernel(
    reference: Callable[Concatenate[SomeKernelSet, Arguments], None],
) -> Callable[Concatenate[SomeKernelSet, Arguments], None]:
    """Define a kernel. The method gives its name and signature on every backend, and its body is the reference."""

    @wraps(reference)
    def record(self: SomeKernelSet, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self.ops.append(self.bind(reference, *args, **kwargs))

    return record


def grain_limit(grains: int) -> float:
    """The largest size of a grain at which `grains` of them still add exactly."""
    next_power_of_two = 1 << (grains - 1).bit_length()
    return EXACT_RANGE / next_power_of_two
