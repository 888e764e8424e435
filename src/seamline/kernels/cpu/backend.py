"""Weights and pages as the C++ kernels pack them, and the threads that run those kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from seamline import _native
from seamline.errors import InputError
from seamline.kernels.backend import Backend
from seamline.kernels.cpu.kernels import CpuKernels
from seamline.kernels.cpu.program import CpuProgram
from seamline.kernels.definitions import Kernels
from seamline.kernels.fp8 import Fp8Rows
from seamline.kernels.operands import Pages
from seamline.kernels.program import Op
from seamline.kernels.sampling import SampleRequest, SampleResult

_PACKED_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class CpuBackend(Backend):
    """With `dtype` float32, every instruction set gives the same bits.

    With bfloat16, a CPU that has bfloat16 dot instructions also rounds what it multiplies by bfloat16 weights, keys
    and values. Sums are float32 either way. Thread i runs on `cores[i]`, and the calling thread is thread 0.
    """

    def __init__(self, threads: int, cores: Sequence[int] | None, dtype: str, isa: str | None = None) -> None:
        available = _native.instruction_sets()
        self.isa = isa or available[0]
        if self.isa not in available:
            raise InputError(f"This CPU cannot run the instruction set {isa!r}. Use one of {', '.join(available)}.")
        if dtype not in ("float32", "bfloat16"):
            raise InputError(f"The CPU kernels cannot compute in {dtype!r}. Use float32 or bfloat16.")
        self._pool = _native.Pool(threads, list(cores or ()))
        self._native = _native.Backend(self._pool, self.isa, dtype == "bfloat16")

    def pack(
        self, weights: Iterable[Tensor | Fp8Rows], shape: tuple[int, int, int], format: str, grain: int, gated: bool
    ) -> Tensor:
        stack, outputs, inputs = shape
        packing = _native.Packing(format, outputs, inputs, grain, gated)
        data = torch.from_numpy(self._native.allocate(stack * packing.bytes)).view(stack, packing.bytes)
        filled = 0
        for piece in filter(len, weights):
            if filled >= stack * outputs:
                raise ValueError(f"pack expects {stack * outputs} rows, and was given more.")
            if isinstance(piece, Fp8Rows):
                rows = piece.codes.view(torch.uint8)
                scales = piece.scales.contiguous()
            else:
                rows = piece if piece.dtype in _PACKED_FLOATS else piece.float()
                scales = None
            if rows.stride(-1) != 1:
                rows = rows.contiguous()
            slot, first = divmod(filled, outputs)
            self._native.pack(packing, data[slot], first, rows, scales)
            filled += len(piece)
        return data

    def pages(self, count: int, heads: int, key_width: int, value_width: int, in_keys: bool, dtype: str) -> Pages:
        page_bytes = _native.page_bytes(dtype, heads, key_width, value_width, in_keys)
        element = getattr(torch, dtype)
        shape = (count, page_bytes // element.itemsize)
        if all(shape):
            data = torch.from_numpy(_native.map_memory(count * page_bytes)).view(element).view(shape)
        else:
            data = torch.empty(shape, dtype=element)
        return Pages(data, heads, key_width, value_width, in_keys)

    def kernels(self, ops: list[Op], limit: float) -> Kernels:
        return CpuKernels(ops, limit, self._native)

    def program(self, ops: Sequence[Op]) -> CpuProgram:
        return CpuProgram(ops, self._pool)

    def start_sampling(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Callable[[], list[SampleResult]]:
        results = [SampleResult(*fields) for fields in self._native.sample(logits, requests)]
        return lambda: results
