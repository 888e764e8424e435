"""Two transports as one: shared memory for the groups within a host, and another for those that cross hosts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from seamline.kernels.operands import AddNorm, Rows, Unfinalized
from seamline.transport.interface import Route, Transfer, Transport

if TYPE_CHECKING:
    from torch import Tensor


class MixedTransport(Transport):
    """The choice is made when an exchange is bound, so a replay pays nothing for it."""

    def __init__(self, within_host: Transport, between_hosts: Transport, crossing: Iterable[tuple[int, ...]]) -> None:
        """`crossing` lists the groups that have ranks on several hosts."""
        self._within_host = within_host
        self._between_hosts = between_hosts
        self._crossing = frozenset(crossing)

    def all_reduce(self, route: Route, x: Rows) -> Transfer:
        return self._transport_for(route).all_reduce(route, x)

    def reduce_scatter(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        return self._transport_for(route).reduce_scatter(route, x, edges, out)

    def all_gather(self, route: Route, x: Rows, edges: Tensor, out: Rows) -> Transfer:
        return self._transport_for(route).all_gather(route, x, edges, out)

    def all_to_all(self, route: Route, x: Rows, edges: Tensor, out: Rows, out_edges: Tensor) -> Transfer:
        return self._transport_for(route).all_to_all(route, x, edges, out, out_edges)

    def columns_to_homes(self, route: Route, x: Rows, edges: Tensor, columns: Sequence[range], out: Rows) -> Transfer:
        return self._transport_for(route).columns_to_homes(route, x, edges, columns, out)

    def send(self, route: Route, x: Rows) -> Transfer:
        return self._transport_for(route).send(route, x)

    def receive(self, route: Route, out: Rows) -> Transfer:
        return self._transport_for(route).receive(route, out)

    def reduce_add_norm(self, route: Route, x: Rows | Unfinalized, plus: Rows | None, then: AddNorm) -> Transfer | None:
        return self._transport_for(route).reduce_add_norm(route, x, plus, then)

    def close(self) -> None:
        self._within_host.close()
        self._between_hosts.close()

    def _transport_for(self, route: Route) -> Transport:
        return self._between_hosts if route.ranks in self._crossing else self._within_host
