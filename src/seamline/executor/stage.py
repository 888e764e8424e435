"""A stage as one rank holds it: its rules for the residual, and its shard of each branch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.kernels.operands import Rows, Unfinalized

if TYPE_CHECKING:
    from torch import Tensor

    from seamline.executor.tracer import Tracer


@dataclass(frozen=True)
class Shard:
    """One rank's part of a branch, with its weights loaded.

    `run` leaves its input unchanged. A branch that takes no input gets its output's rows, with no columns.
    """

    run: Callable[[Rows, Tracer], Rows | Unfinalized]
    prologue: Callable[[Rows, int, Tracer], Rows] | None = None  # it is also told its rows' span
    fetch_source: FetchSource | None = None


@dataclass(frozen=True)
class FetchSource:
    """The weights that this rank contributes to a DWDP fetch."""

    weights: Tensor  # uint8 [its experts, bytes]
    edges: Tensor  # int32: where each member's experts begin, and where they end
    experts: int  # of all members. The host cannot read it from `edges`, which may lie on a device.


Reader = Callable[[Rows, Rows, "Tracer"], None]
"""Fills its second argument from its first: a stage's input from the residual, or any normed rows."""

Updater = Callable[[Rows, Rows, "Tracer"], None]
"""Updates its first argument, the residual, with a stage's complete output."""


@dataclass(frozen=True)
class NormRead:
    """The plain read: an RMS norm of the residual's first columns. A fusion can take it over."""

    weight: Tensor
    eps: float

    def __call__(self, x: Rows, out: Rows, tracer: Tracer) -> None:
        tracer.kernels.rms_norm(x.columns(0, out.width), self.weight, self.eps, out)


@dataclass(frozen=True)
class ScaledAdd:
    """The plain update: adds to the residual's first columns. A fusion can take it over."""

    scale: float = 1.0

    def __call__(self, residual: Rows, output: Rows, tracer: Tracer) -> None:
        tracer.kernels.add(output, residual.columns(0, output.width), self.scale)


@dataclass(frozen=True)
class LoadedStage:
    read: Reader | None
    shards: tuple[Shard, ...]
    update: Updater
    after_tap: Callable[[Rows, Tracer], None] | None = None  # a last change to the residual, which no tap sees
