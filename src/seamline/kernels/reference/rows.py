"""How the reference kernels work on live rows without asking a device how many there are.

A kernel computes on every row that may be live, and its writes leave the dead ones as they were. So no shape depends
on a value, and a step can be captured or compiled. The host knows its own values for free, and there the work is cut
down to them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seamline.kernels.operands import Rows


def is_known(value: Tensor) -> bool:
    return value.is_cpu and not torch.compiler.is_compiling()


def most(count: Tensor, capacity: int) -> int:
    """A bound on `count`."""
    return int(count) if is_known(count) else capacity


def live(rows: Rows) -> Tensor:
    """The rows that may be live."""
    return rows.data[: most(rows.count, len(rows.data))]


def alive(rows: Rows) -> Tensor:
    """Which of `live(rows)` are, in a shape that broadcasts against them."""
    return (places_in(live(rows)) < rows.count).view(-1, *[1] * (rows.data.ndim - 1))


def at_least(marks: Tensor) -> Tensor | slice | None:
    """An index that takes in all marked rows, or None if it is known that there are none."""
    if not is_known(marks):
        return slice(None)
    return marks.nonzero()[:, 0] if marks.any() else None


def put(out: Rows, values: Tensor) -> None:
    target = live(out)
    target.copy_(values.to(target.dtype).where(alive(out), target))


def for_each(rows: Rows, table: Tensor) -> Tensor:
    """A table's entry for each of `live(rows)`, as an index. That of a dead row is 0."""
    return table[: len(live(rows))].where(alive(rows).flatten(), 0).long()


def scatter(into: Tensor, table: Tensor, rows: Rows, values: Tensor) -> None:
    """`into[table[i]] = values[i]` for live rows. A dead row repeats the first row's write, or else changes nothing."""
    source = for_each(rows, places_in(values))
    into[for_each(rows, table)[source]] = values[source].to(into.dtype).where(rows.count > 0, into[0])


def places_in(x: Tensor, axis: int = 0) -> Tensor:
    return torch.arange(x.shape[axis], device=x.device)


def picked(x: Tensor, heads: Sequence[int]) -> Tensor:
    """`x[:, heads]`, without sending the list to the device."""
    return torch.stack([x[:, head] for head in heads], 1) if heads else x[:, :0]
