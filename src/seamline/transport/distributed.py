"""Exchanges through torch.distributed's backends: between hosts, or on loopback.

Only `rendezvous.py` names Gloo. The groups are this transport's own, so torch's default group stays free.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work

from seamline.errors import EngineError
from seamline.kernels.operands import Rows
from seamline.transport.interface import Route, Transfer, Transport
from seamline.transport.process_groups import Group, ProcessGroups
from seamline.transport.status_table import RankStatus

MOST_UNFINISHED_SENDS = 16

Finish = Callable[[], object]


class DistributedTransport(Transport):
    """An op starts its collective and returns, and the backend's own threads carry it on."""

    def __init__(self, rendezvous: ProcessGroups, rank: int, rank_status: RankStatus) -> None:
        self._rank = rank
        self._rank_status = rank_status
        self._groups = rendezvous.groups(rank)
        self._sends: deque[Work] = deque()

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        def begin(group: Group) -> Finish:
            live = _live(x)
            total = live.contiguous()
            work = group.allreduce([total])
            return lambda: (work.wait(), total is live or live.copy_(total))

        return self._transfer(route, begin)

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        """The slices are ragged, so they travel as an all-to-all, and are summed here in rank order."""

        def begin(group: Group) -> Finish:
            rows, counts = _scattered(x, edges)
            own = counts[group.rank()]
            arrival = _swap(group, rows, counts, [(own, x.width)] * group.size())

            def finish() -> None:
                first, *others = arrival()
                total = out.data[:own].copy_(first)
                for addend in others:
                    total += addend

            return finish

        return self._transfer(route, begin)

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        def begin(group: Group) -> Finish:
            live, members, bounds = _live(x), group.size(), edges.tolist()
            shapes = [(stop - start, x.width) for start, stop in pairwise(bounds)]
            arrival = _swap(group, live.repeat(members, 1), [len(live)] * members, shapes)
            return lambda: _lay(arrival(), out.data[bounds[0] : bounds[-1]])

        return self._transfer(route, begin)

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        """A receiver must know its sizes, so `start` waits for the members' counts. The rows travel after it."""

        def begin(group: Group) -> Finish:
            rows, counts = _scattered(x, edges)
            arriving = edges.new_empty(group.size())
            group.alltoall_base(arriving, edges.diff(), [], []).wait()
            arrival = _swap(group, rows, counts, [(count, x.width) for count in arriving.tolist()])

            def finish() -> None:
                bounds = [0, *accumulate(arriving.tolist())]
                _lay(arrival(), out.data[: bounds[-1]])
                out_edges.copy_(torch.tensor(bounds))

            return finish

        return self._transfer(route, begin)

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        def begin(group: Group) -> Finish:
            rows, counts = _scattered(x, edges)
            own = counts[group.rank()]
            arrival = _swap(group, rows, counts, [(own, len(held)) for held in columns])

            def finish() -> None:
                for held, part in zip(columns, arrival(), strict=True):
                    out.data[:own, held.start : held.stop] = part

            return finish

        return self._transfer(route, begin)

    def send(self, route: Route, x: Rows) -> Transfer:
        """A backend's send ends only once it is received, so it sends a copy, and is waited for much later."""

        def begin(group: Group) -> Finish:
            self._sends.append(group.send([_live(x).clone(memory_format=torch.contiguous_format)], 1, route.lane))
            return lambda: self._finish_sends(leave=MOST_UNFINISHED_SENDS)

        return self._transfer(route, begin)

    def receive(self, route: Route, out: Rows) -> Transfer:
        def begin(group: Group) -> Finish:
            live = _live(out)
            arrived = live.contiguous()
            work = group.recv([arrived], 0, route.lane)
            return lambda: (work.wait(), arrived is live or live.copy_(arrived))

        return self._transfer(route, begin)

    def close(self) -> None:
        self._finish_sends(leave=0)
        self._groups.clear()

    def _finish_sends(self, leave: int) -> None:
        while len(self._sends) > leave:
            self._sends.popleft().wait()

    def _transfer(self, route: Route, begin: Callable[[Group], Finish]) -> Transfer:
        if route.ranks not in self._groups:
            raise EngineError(f'Rank {self._rank} has no group of ranks {route.ranks} for "{route.label}".')
        in_flight: list[Finish] = []

        def standing(action: Finish) -> None:
            self._rank_status.wait_at(f'"{route.label}"')
            try:
                action()
            except RuntimeError as error:
                raise EngineError(f'Rank {self._rank} is at "{route.label}", and its backend says: {error}') from error
            self._rank_status.go_on()

        return Transfer(
            start=lambda: standing(lambda: in_flight.append(begin(self._groups[route.ranks]))),
            wait=lambda: standing(in_flight.pop()),
        )


def _live(rows: Rows) -> Tensor:
    return rows.data[: int(rows.count)]


def _scattered(x: Rows, edges: Tensor) -> tuple[Tensor, list[int]]:
    """All members' rows of x, and how many each has."""
    bounds = edges.tolist()
    return x.data[bounds[0] : bounds[-1]], [stop - start for start, stop in pairwise(bounds)]


def _swap(group: Group, rows: Tensor, counts: list[int], shapes: list[tuple[int, int]]) -> Callable[[], list[Tensor]]:
    """Start sending member p the next `counts[p]` rows. The function returned waits for its part, of `shapes[p]`."""
    sizes = [count * width for count, width in shapes]
    arrived = rows.new_empty(sum(sizes))
    work = group.alltoall_base(arrived, rows.contiguous().flatten(), sizes, [count * rows.shape[1] for count in counts])

    def arrival() -> list[Tensor]:
        work.wait()
        return [part.view(shape) for part, shape in zip(arrived.split(sizes), shapes, strict=True)]

    return arrival


def _lay(parts: list[Tensor], out: Tensor) -> None:
    """Copy `parts` end to end into `out`, whose rows may be strided."""
    for part, rows in zip(parts, out.split([len(part) for part in parts]), strict=True):
        rows.copy_(part)
