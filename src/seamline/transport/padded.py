"""Exchanges in which every member sends the same, fixed number of rows, as NCCL and CUDA graphs need.

Buffers travel whole. Their live rows are found on the device, so the host never learns a count. Dead rows may hold
anything: they meet only other dead rows, and those of an output are overwritten. Members' buffers must be equally
large, which `executor.buckets` sees to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective
from seamline.planning.shards import ceil_div
from seamline.transport.interface import Route, Transfer, Transport

Wait = Callable[[], Tensor | None]
"""Returns a collective's result, ordered before the device's next work.

It returns None while the result still depends on another rank of this process.
"""


class Links(ABC):
    """One rank's collectives on contiguous tensors, whose shape is the same on all members."""

    @abstractmethod
    def start(self, collective: Collective, route: Route, x: Tensor) -> Wait:
        """Members' shares lie along the first axis. A result may be x itself, and a receiver's x gives the shape."""

    @abstractmethod
    def close(self) -> None: ...


class PaddedTransport(Transport):
    def __init__(self, links: Links) -> None:
        self._links = links

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        return self._transfer(route, Collective.ALL_REDUCE, lambda: [x.data], lambda total: _copy_into(total, x))

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        def pack() -> list[Tensor]:
            return [_pad_per_member(x.data, edges, len(out.data))]

        return self._transfer(route, Collective.REDUCE_SCATTER, pack, lambda total: _copy_into(total, out))

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        missing_rows = ceil_div(len(out.data), len(route.ranks)) - len(x.data)  # shares of experts may differ by one

        def pack() -> list[Tensor]:
            return [pad(x.data, (0, 0, 0, missing_rows)) if missing_rows > 0 else x.data]

        return self._transfer(route, Collective.ALL_GATHER, pack, lambda received: _unpad_into(received, edges, out))

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        """The rows travel in one collective, and their counts in a second."""
        # A row goes to a member at most once, so the larger buffer has a full share for each member.
        rows_per_member = max(len(x.data), len(out.data)) // len(route.ranks)

        def pack() -> list[Tensor]:
            return [_pad_per_member(x.data, edges, rows_per_member), edges.diff()]

        def unpack(received: Tensor, counts: Tensor) -> None:
            out_edges.copy_(pad(counts.cumsum(0), (1, 0)))
            _unpad_into(received, out_edges, out)

        return self._transfer(route, Collective.ALL_TO_ALL, pack, unpack)

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        missing_columns = max(len(each) for each in columns) - x.width

        def pack() -> list[Tensor]:
            rows = _pad_per_member(x.data, edges, len(out.data))
            return [pad(rows, (0, missing_columns))]

        def unpack(received: Tensor) -> None:
            for member_columns, part in zip(columns, received.split(len(out.data)), strict=True):
                out.data[:, member_columns.start : member_columns.stop] = part[:, : len(member_columns)]

        return self._transfer(route, Collective.ALL_TO_ALL, pack, unpack)

    def send(self, route: Route, x: Rows) -> Transfer:
        """What the device is given after the wait does wait for the receiver, since a graph must hold a whole send."""
        return self._transfer(route, Collective.SEND, lambda: [x.data], lambda _: None)

    def receive(self, route: Route, out: Rows) -> Transfer:
        return self._transfer(route, Collective.SEND, lambda: [out.data], lambda received: _copy_into(received, out))

    def close(self) -> None:
        self._links.close()

    def _transfer(
        self, route: Route, collective: Collective, pack: Callable[[], list[Tensor]], unpack: Callable[..., None]
    ) -> Transfer:
        """Each tensor that `pack` returns travels in a collective of its own, and `unpack` gets all the results."""
        in_flight: list[Wait] = []

        def start() -> None:
            for tensor in pack():
                in_flight.append(self._links.start(collective, route, tensor.contiguous()))

        def wait() -> bool:
            results = [wait_for_result() for wait_for_result in in_flight]
            if any(result is None for result in results):
                return False
            in_flight.clear()
            unpack(*results)
            return True

        return Transfer(start, wait)


def _copy_into(result: Tensor, out: Rows) -> None:
    if result is not out.data:
        out.data.copy_(result)


def _pad_per_member(x: Tensor, edges: Tensor, rows_per_member: int) -> Tensor:
    """An equal share of rows for each member, which begins with its live rows of x."""
    source_rows = edges[:-1, None] + torch.arange(rows_per_member, device=x.device)
    return x[source_rows.flatten().clamp(max=len(x) - 1)]


def _unpad_into(received: Tensor, edges: Tensor, out: Rows) -> None:
    """The inverse of `_pad_per_member`."""
    rows_per_member = len(received) // (len(edges) - 1)
    rows = torch.arange(len(out.data), device=received.device)
    member = (rows[:, None] >= edges[1:-1]).sum(1)  # that each row comes from
    source_rows = member * rows_per_member + rows - edges[member]
    out.data.copy_(received[source_rows.clamp(0, len(received) - 1)])
