"""Exchanges in which every member sends the same, fixed number of rows, as NCCL and CUDA graphs need.

Buffers travel whole. Their live rows are found on the device, so the host never learns a count. Dead rows may hold
anything: they meet only other dead rows, and those of an output are overwritten. Members' buffers must be equally
large, which `stream.buckets` sees to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective
from seamline.transport.interface import Route, Transfer, Transport

Arrival = Callable[[], Tensor | None]
"""Orders the result before whatever the device is given next. None while it depends on a rank of this process."""


class Links(ABC):
    """One rank's collectives on contiguous tensors, whose shape is the same on all members."""

    @abstractmethod
    def start(self, collective: Collective, route: Route, x: Tensor) -> Arrival:
        """Members' shares lie along the first axis. A result may be x itself, and a receiver's x gives the shape."""

    @abstractmethod
    def close(self) -> None: ...


class PaddedTransport(Transport):
    def __init__(self, links: Links) -> None:
        self._links = links

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        return self._transfer(route, Collective.ALL_REDUCE, lambda: [x.data], lambda total: _land(total, x))

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        return self._transfer(
            route,
            Collective.REDUCE_SCATTER,
            lambda: [_spread(x.data, edges, len(out.data))],
            lambda total: _land(total, out),
        )

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        missing = -(-len(out.data) // len(route.ranks)) - len(x.data)  # shares of experts may differ by one
        return self._transfer(
            route,
            Collective.ALL_GATHER,
            lambda: [pad(x.data, (0, 0, 0, missing)) if missing > 0 else x.data],
            lambda arrived: _close_up(arrived, edges, out),
        )

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        """A row goes to a member at most once, so the larger buffer has a full share for each member."""
        share = max(len(x.data), len(out.data)) // len(route.ranks)

        def land(arrived: Tensor, counts: Tensor) -> None:
            out_edges.copy_(pad(counts.cumsum(0), (1, 0)))
            _close_up(arrived, out_edges, out)

        return self._transfer(route, Collective.ALL_TO_ALL, lambda: [_spread(x.data, edges, share), edges.diff()], land)

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        missing = max(map(len, columns)) - x.width

        def land(arrived: Tensor) -> None:
            for held, part in zip(columns, arrived.split(len(out.data)), strict=True):
                out.data[:, held.start : held.stop] = part[:, : len(held)]

        return self._transfer(
            route, Collective.ALL_TO_ALL, lambda: [pad(_spread(x.data, edges, len(out.data)), (0, missing))], land
        )

    def send(self, route: Route, x: Rows) -> Transfer:
        """What the device is given after the wait does wait for the receiver, since a graph must hold a whole send."""
        return self._transfer(route, Collective.SEND, lambda: [x.data], lambda _: None)

    def receive(self, route: Route, out: Rows) -> Transfer:
        return self._transfer(route, Collective.SEND, lambda: [out.data], lambda arrived: _land(arrived, out))

    def close(self) -> None:
        self._links.close()

    def _transfer(
        self, route: Route, collective: Collective, outgoing: Callable[[], list[Tensor]], land: Callable[..., None]
    ) -> Transfer:
        in_flight: list[Arrival] = []

        def start() -> None:
            in_flight.extend([self._links.start(collective, route, x.contiguous()) for x in outgoing()])

        def wait() -> bool:
            arrived = [arrival() for arrival in in_flight]
            if any(result is None for result in arrived):
                return False
            in_flight.clear()
            land(*arrived)
            return True

        return Transfer(start, wait)


def _land(arrived: Tensor, out: Rows) -> None:
    if arrived is not out.data:
        out.data.copy_(arrived)


def _spread(x: Tensor, edges: Tensor, share: int) -> Tensor:
    """Each member's rows, at the start of its `share` of rows."""
    rows = edges[:-1, None] + torch.arange(share, device=x.device)
    return x[rows.flatten().clamp(max=len(x) - 1)]


def _close_up(arrived: Tensor, edges: Tensor, out: Rows) -> None:
    """The inverse of `_spread`."""
    share, rows = len(arrived) // (len(edges) - 1), torch.arange(len(out.data), device=arrived.device)
    member = (rows[:, None] >= edges[1:-1]).sum(1)
    out.data.copy_(arrived[(member * share + rows - edges[member]).clamp(0, len(arrived) - 1)])
