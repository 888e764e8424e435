"""RMS norms, as a stage's read of the residual or within a block. A loaded norm may write over its input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.blocks.block import Weights
from seamline.blocks.rules import Read
from seamline.errors import CheckpointError
from seamline.executor.stage import NormRead, Reader
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.placement import Group

if TYPE_CHECKING:
    from torch import Tensor

SQUARES = "heads' squares"


@dataclass(frozen=True)
class RMSNorm(Read):
    at: Weights
    eps: float
    scale: float = 1.0  # of its output
    offset: float = 0.0  # 1 where the checkpoint stores each weight less one

    @property
    def plain(self) -> bool:
        return True

    def weight(self, width: int, loader: Loader, own: range | None = None) -> Tensor:
        piece = self.at.weight(width).along(0, range(width) if own is None else own)
        return loader.vector(piece, then=lambda weight: (weight + self.offset) * self.scale)

    def load(self, width: int, loader: Loader) -> Reader:
        return NormRead(self.weight(width, loader), self.eps)


NormAt = Callable[[Weights], RMSNorm]


@dataclass(frozen=True)
class GroupedNorm(Read):
    """Each of `groups` equal slices is normed apart."""

    norm: RMSNorm
    groups: int

    def load(self, width: int, loader: Loader) -> Reader:
        if width % self.groups:
            raise CheckpointError(f"A norm cannot cut {width} columns into {self.groups} groups. Correct config.json.")
        weight = self.norm.weight(width, loader)

        def normalize(x: Rows, out: Rows, tracer: Tracer) -> None:
            squares, slices = tracer.like(x, self.groups), out.heads(self.groups, width // self.groups)
            tracer.kernels.take(x.columns(0, width), out)
            tracer.kernels.squares(slices, squares)
            tracer.kernels.norm_across(slices, squares, 0, 1, weight, self.norm.eps)

        return normalize


@dataclass(frozen=True)
class GatedNorm(Read):
    """The normed row gates itself through a bottleneck. Despite the names, "up" narrows and "down" widens."""

    norm: RMSNorm
    bottleneck: int

    def load(self, width: int, loader: Loader) -> Reader:
        at, normalize = self.norm.at, self.norm.load(width, loader)
        up = rows_of((at / "gate_up_projection").weight(self.bottleneck, width))
        down = rows_of((at / "gate_down_projection").weight(width, self.bottleneck))
        # The gate sees the row without the norm's scale.
        silu, unscaled = Activation(gated=False), [1 / self.norm.scale]
        narrow = loader.matrix(Linear(up, scales=unscaled, activation=silu, role=Role.DECISIVE))
        widen = loader.matrix(Linear(down, role=Role.DECISIVE))

        def gated(x: Rows, out: Rows, tracer: Tracer) -> None:
            inside, gates = tracer.like(x, self.bottleneck), tracer.like(x, width)
            normalize(x, out, tracer)
            tracer.kernels.matmul(out, narrow, inside)
            tracer.kernels.matmul(inside, widen, gates)
            tracer.kernels.gate(out, gates, "sigmoid")

        return gated


@dataclass(frozen=True, eq=False)
class NormAcross:
    """One rank's part in a norm over groups of heads, of which other ranks hold some."""

    weight: Tensor
    eps: float
    total: int  # heads on all ranks
    group: int  # heads that are normed together
    held: range
    counted: range  # of those, the ones for which this rank answers: a copied head counts once


def squares_exchanges(ranks: int, heads: int) -> tuple[Exchange, ...]:
    return (Exchange(SQUARES, Collective.ALL_REDUCE, Group(ranks), Wire(heads)),) if ranks > 1 else ()


def norm_across_ranks(ranks: int, tracer: Tracer, *parts: tuple[NormAcross, Rows]) -> None:
    """In place. Each head's squares have one addend that is not zero, so their all-reduce is an exact gather."""
    totals = [norm.total for norm, _ in parts]
    squares = tracer.like(parts[0][1], sum(totals))
    tracer.kernels.fill(squares)
    for (norm, x), own in zip(parts, squares.split(*totals), strict=True):
        first = norm.counted.start - norm.held.start
        counted = Rows(x.data[:, first : first + len(norm.counted)], x.count)
        tracer.kernels.squares(counted, own.columns(norm.counted.start, norm.counted.stop))
    if ranks > 1:
        tracer.all_reduce(SQUARES, Group(ranks), squares)
    for (norm, x), own in zip(parts, squares.split(*totals), strict=True):
        tracer.kernels.norm_across(x, own, norm.held.start, norm.group, norm.weight, norm.eps)
