"""RMS norms over several heads, which may lie on different ranks. The ranks exchange each head's sum of squares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.placement import Group
from seamline.planning.shared_work import CrossRankNorm, Partition

if TYPE_CHECKING:
    from torch import Tensor

SQUARES = "heads' squares"


@dataclass(frozen=True, eq=False)
class NormShard:
    """One rank's part of one norm."""

    weight: Tensor  # of the columns of its heads
    eps: float
    heads: range  # that it holds
    group_size: int  # how many heads are normed together


def declare_norms(num_ranks: int, *counted: Partition) -> CrossRankNorm:
    """For each norm, `counted` says which of `num_ranks` ranks counts each head. All share one all-reduce."""
    if num_ranks == 1:
        return CrossRankNorm(counted)
    num_heads = sum(heads.total for heads in counted)
    return CrossRankNorm(counted, Exchange(SQUARES, Collective.ALL_REDUCE, Group(num_ranks), Wire(num_heads)))


def run_norms(tracer: Tracer, *norms: tuple[NormShard, Rows]) -> None:
    """Norm each [rows, heads, width] in place, in the order in which the norms were declared.

    Each head's squares have one addend that is not zero, so their all-reduce is exact.
    """
    declared = tracer.declared(CrossRankNorm)
    heads_per_norm = [heads.total for heads in declared.counted]
    _, first_input = norms[0]
    all_squares = tracer.like(first_input, sum(heads_per_norm))
    squares_per_norm = all_squares.split(*heads_per_norm)

    tracer.kernels.fill(all_squares)
    for (norm, x), squares, partition in zip(norms, squares_per_norm, declared.counted, strict=True):
        counted = partition.of(tracer.rank)
        first = counted.start - norm.heads.start
        counted_heads = Rows(x.data[:, first : first + len(counted)], x.count)
        tracer.kernels.squares(counted_heads, squares.columns(counted.start, counted.stop))
    if declared.all_reduce:
        tracer.all_reduce(declared.all_reduce, all_squares)
    for (norm, x), squares in zip(norms, squares_per_norm, strict=True):
        tracer.kernels.norm_across(x, squares, norm.heads.start, norm.group_size, norm.weight, norm.eps)
