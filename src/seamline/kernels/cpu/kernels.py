"""Binds every kernel to the C++ of the same name, which checks the call's arguments."""

from collections.abc import Callable
from functools import cache
from inspect import signature

from seamline import _native
from seamline.kernels.definitions import Kernels
from seamline.kernels.program import Op

_cached_signature = cache(signature)


class CpuKernels(Kernels):
    def __init__(self, ops: list[Op], limit: float, backend: _native.Backend) -> None:
        super().__init__(ops, limit)
        self._backend = backend

    def bind(self, reference: Callable[..., None], /, *args: object, **kwargs: object) -> Op:
        """C++ takes all the arguments by position, in the order of the definition, with the defaults filled in."""
        call = _cached_signature(reference).bind(self, *args, **kwargs)
        call.apply_defaults()
        _self, *arguments = call.arguments.values()
        return _native.kernel(self._backend, self.limit, reference.__name__, *arguments)
