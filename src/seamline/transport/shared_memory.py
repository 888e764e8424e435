"""Exchanges through memory that all ranks of a replica map, be they processes or turns of one thread.

The ops are native, so a recorded step replays them with no Python between. csrc/exchange/mailbox.h has the protocol.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from io import FileIO
from typing import TYPE_CHECKING

from seamline._native import Mailbox, Waiting
from seamline.errors import EngineError
from seamline.kernels.operands import AddNorm, Rows, Unfinalized
from seamline.transport.interface import LANES, Route, Topology, Transfer, Transport
from seamline.transport.status_table import RankStatus

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["SharedMemoryTransport", "SharedRegion", "Waiting"]


class SharedRegion:
    """A replica's memory, shared with forked processes. It has no name, so it goes when the last of them does."""

    def __init__(self, topology: Topology) -> None:
        self.shape = topology.ranks, LANES, topology.message_bytes
        size = Mailbox.segment_bytes(*self.shape)
        try:
            # Unlike an anonymous mapping, a file is not charged for the pages that are never touched.
            with FileIO(os.memfd_create("seamline-segment"), "r+") as file:
                file.truncate(size)
                self.memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise EngineError(
                f"Cannot map {size >> 20} MiB of address space for the ranks' messages: {error.strerror}. "
                "Raise `ulimit -v` and `ulimit -f`, or lower --chunked-prefill-size."
            ) from None


class SharedMemoryTransport(Transport):
    def __init__(self, region: SharedRegion, rank: int, rank_status: RankStatus, waiting: Waiting) -> None:
        self._mailbox = Mailbox.open(*region.shape, memoryview(region.memory), rank, rank_status.memory, waiting)

    @property
    def moves(self) -> int:
        """Grows whenever this rank does something that another may be waiting for."""
        return self._mailbox.moves

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        return Transfer(*self._mailbox.all_reduce(route, x, None))

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        return Transfer(*self._mailbox.reduce_scatter(route, x, edges, out))

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        return Transfer(*self._mailbox.all_gather(route, x, edges, out))

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        return Transfer(*self._mailbox.all_to_all(route, x, edges, out, out_edges))

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        return Transfer(*self._mailbox.columns_to_homes(route, x, edges, columns, out))

    def send(self, route: Route, x: Rows) -> Transfer:
        return Transfer(*self._mailbox.hand_over(route, x))

    def receive(self, route: Route, out: Rows) -> Transfer:
        return Transfer(*self._mailbox.hand_over(route, out))

    def reduce_add_norm(self, route: Route, x: Rows | Unfinalized, plus: Rows | None, then: AddNorm) -> Transfer | None:
        if isinstance(x, Unfinalized):
            return Transfer(*self._mailbox.finalize_all_reduce(route, x, plus, then))
        if plus is not None:
            return None
        return Transfer(*self._mailbox.all_reduce(route, x, then))

    def close(self) -> None:
        """There is nothing to flush or unlink. The mapping goes with the last op that points into it."""
