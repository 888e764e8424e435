"""Ragged exchanges through torch.distributed's backends: between hosts, or on loopback.

Only `process_groups.py` names Gloo. The groups are this transport's own, so torch's default group stays free.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work

from seamline.errors import EngineError
from seamline.kernels.operands import Rows
from seamline.transport.interface import Route, Transfer, Transport
from seamline.transport.process_groups import ProcessGroup, ProcessGroups
from seamline.transport.status_table import RankStatus

MAX_UNFINISHED_SENDS = 16

T = TypeVar("T")
Finish = Callable[[], None]
"""Waits for a collective that has begun, and puts its result in place."""


class DistributedTransport(Transport):
    """An op starts its collective and returns, and the backend's own threads carry it on."""

    def __init__(self, process_groups: ProcessGroups, rank: int, rank_status: RankStatus) -> None:
        self._rank = rank
        self._rank_status = rank_status
        self._groups = process_groups.groups(rank)
        self._unfinished_sends: deque[Work] = deque()

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        def begin(group: ProcessGroup) -> Finish:
            live = _live_rows(x)
            contiguous = live.contiguous()
            return _wait_and_copy_back(group.allreduce([contiguous]), contiguous, live)

        return self._transfer(route, begin)

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        """The slices are ragged, so they travel as an all-to-all, and are summed here in rank order."""

        def begin(group: ProcessGroup) -> Finish:
            rows, counts = _rows_by_member(x, edges)
            own_count = counts[group.rank()]
            receive = _start_all_to_all(group, rows, counts, [(own_count, x.width)] * group.size())

            def finish() -> None:
                first, *others = receive()
                total = out.data[:own_count].copy_(first)
                for addend in others:
                    total += addend

            return finish

        return self._transfer(route, begin)

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        """Ragged too, so each member sends a copy of its rows to every member."""

        def begin(group: ProcessGroup) -> Finish:
            live, size = _live_rows(x), group.size()
            bounds = edges.tolist()
            shapes = [(stop - start, x.width) for start, stop in pairwise(bounds)]
            receive = _start_all_to_all(group, live.repeat(size, 1), [len(live)] * size, shapes)
            return lambda: _concatenate_into(receive(), out.data[bounds[0] : bounds[-1]])

        return self._transfer(route, begin)

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        """A receiver must know its sizes, so `start` waits for the members' counts. The rows travel after it."""

        def begin(group: ProcessGroup) -> Finish:
            rows, counts = _rows_by_member(x, edges)
            incoming = edges.new_empty(group.size())
            group.alltoall_base(incoming, edges.diff(), [], []).wait()
            incoming_counts = incoming.tolist()
            receive = _start_all_to_all(group, rows, counts, [(count, x.width) for count in incoming_counts])

            def finish() -> None:
                bounds = [0, *accumulate(incoming_counts)]
                _concatenate_into(receive(), out.data[: bounds[-1]])
                out_edges.copy_(torch.tensor(bounds))

            return finish

        return self._transfer(route, begin)

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        def begin(group: ProcessGroup) -> Finish:
            rows, counts = _rows_by_member(x, edges)
            own_count = counts[group.rank()]
            receive = _start_all_to_all(group, rows, counts, [(own_count, len(each)) for each in columns])

            def finish() -> None:
                for member_columns, part in zip(columns, receive(), strict=True):
                    out.data[:own_count, member_columns.start : member_columns.stop] = part

            return finish

        return self._transfer(route, begin)

    def send(self, route: Route, x: Rows) -> Transfer:
        """A backend's send ends only once it is received, so it sends a copy, and is waited for much later."""

        def begin(group: ProcessGroup) -> Finish:
            copy = _live_rows(x).clone(memory_format=torch.contiguous_format)
            receiver, tag = 1, route.lane
            self._unfinished_sends.append(group.send([copy], receiver, tag))
            return lambda: self._finish_sends(leave=MAX_UNFINISHED_SENDS)

        return self._transfer(route, begin)

    def receive(self, route: Route, out: Rows) -> Transfer:
        def begin(group: ProcessGroup) -> Finish:
            live = _live_rows(out)
            contiguous = live.contiguous()
            sender, tag = 0, route.lane
            return _wait_and_copy_back(group.recv([contiguous], sender, tag), contiguous, live)

        return self._transfer(route, begin)

    def close(self) -> None:
        self._finish_sends(leave=0)
        self._groups.clear()

    def _finish_sends(self, leave: int) -> None:
        while len(self._unfinished_sends) > leave:
            self._unfinished_sends.popleft().wait()

    def _transfer(self, route: Route, begin: Callable[[ProcessGroup], Finish]) -> Transfer:
        if route.ranks not in self._groups:
            raise EngineError(f'Rank {self._rank} has no group of ranks {route.ranks} for "{route.label}".')
        in_flight: list[Finish] = []

        def start() -> None:
            group = self._groups[route.ranks]
            in_flight.append(self._with_status(route, lambda: begin(group)))

        def wait() -> None:
            self._with_status(route, in_flight.pop())

        return Transfer(start, wait)

    def _with_status(self, route: Route, action: Callable[[], T]) -> T:
        """Run what may block, with the exchange posted where the supervisor can read it."""
        self._rank_status.wait_at(f'"{route.label}"')
        try:
            result = action()
        except RuntimeError as error:
            raise EngineError(f'Rank {self._rank} is at "{route.label}", and its backend says: {error}') from error
        self._rank_status.go_on()
        return result


def _live_rows(rows: Rows) -> Tensor:
    return rows.data[: int(rows.count)]


def _wait_and_copy_back(work: Work, contiguous: Tensor, live: Tensor) -> Finish:
    """For a collective that writes to `contiguous`, which is a copy of `live` if that is strided."""

    def finish() -> None:
        work.wait()
        if contiguous is not live:
            live.copy_(contiguous)

    return finish


def _rows_by_member(x: Rows, edges: Tensor) -> tuple[Tensor, list[int]]:
    """All members' rows of x, and how many each has."""
    bounds = edges.tolist()
    return x.data[bounds[0] : bounds[-1]], [stop - start for start, stop in pairwise(bounds)]


def _start_all_to_all(
    group: ProcessGroup, rows: Tensor, send_counts: list[int], receive_shapes: list[tuple[int, int]]
) -> Callable[[], list[Tensor]]:
    """Start sending member p the next `send_counts[p]` rows. The result waits, and returns each member's part."""
    send_sizes = [count * rows.shape[1] for count in send_counts]
    receive_sizes = [count * width for count, width in receive_shapes]
    received = rows.new_empty(sum(receive_sizes))
    work = group.alltoall_base(received, rows.contiguous().flatten(), receive_sizes, send_sizes)

    def receive() -> list[Tensor]:
        work.wait()
        return [part.view(shape) for part, shape in zip(received.split(receive_sizes), receive_shapes, strict=True)]

    return receive


def _concatenate_into(parts: list[Tensor], out: Tensor) -> None:
    """Copy `parts` end to end into `out`, whose rows may be strided."""
    targets = out.split([len(part) for part in parts])
    for part, target in zip(parts, targets, strict=True):
        target.copy_(part)
