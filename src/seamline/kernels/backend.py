"""What a rank asks of a backend, beside its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from seamline.kernels.fp8 import Fp8Rows
from seamline.kernels.interface import Kernels
from seamline.kernels.operands import Pages
from seamline.kernels.program import Op, Program
from seamline.kernels.sampling import SampleRequest, SampleResult

if TYPE_CHECKING:
    from torch import Tensor


class Backend(ABC):
    """Owns the layout of weights and caches, and the threads that run ops."""

    device: str = "cpu"  # PyTorch's name for where its tensors lie

    @abstractmethod
    def pack(
        self, weights: Iterable[Tensor | Fp8Rows], shape: tuple[int, int, int], format: str, grain: int, gated: bool
    ) -> Tensor:
        """`Matrix.data` for `shape` [stack, outputs, inputs].

        `weights` yields the stack's rows in order, in pieces [rows, inputs] of any float dtype that each lie within
        one matrix, so that loading never holds much more than the packed result. An fp8 format takes `Fp8Rows`.
        """

    @abstractmethod
    def pages(self, count: int, heads: int, key_width: int, value_width: int, in_keys: bool, dtype: str) -> Pages:
        """Allocate a cache in float32, bfloat16 or float16. Memory is touched only as pages are used."""

    @abstractmethod
    def kernels(self, ops: list[Op], limit: float) -> Kernels: ...

    @abstractmethod
    def program(self, ops: Sequence[Op]) -> Program: ...

    @abstractmethod
    def start_sampling(self, logits: Tensor, draws: Sequence[SampleRequest]) -> Callable[[], list[SampleResult]]:
        """Answer one draw for each of the first rows of float32 [capacity, vocabulary], which it may edit.

        The buffer is free again for the next op, but the host waits for a device only when it asks for the answers.
        """
