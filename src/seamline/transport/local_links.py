"""Collectives between ranks that take turns in one process, on one device. They need no native code.

They ask all that NCCL does of their members, one order and equal shapes, and report where NCCL would hang.
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from seamline.errors import EngineError
from seamline.planning.declarations import Collective
from seamline.transport.interface import Route
from seamline.transport.padded import Arrival, Links
from seamline.transport.status_table import RankStatus


@dataclass(frozen=True)
class _Post:
    purpose: str
    x: Tensor


Posts = dict[tuple[tuple[int, ...], int], dict[int, _Post]]
"""For each group's n-th collective, what its members have handed in so far. A replica's ranks share one."""


class LocalLinks(Links):
    def __init__(self, posts: Posts, rank: int, rank_status: RankStatus) -> None:
        self._posts, self._rank, self._rank_status = posts, rank, rank_status
        self._started: Counter[tuple[int, ...]] = Counter()

    @property
    def moves(self) -> int:
        """Grows whenever this rank does something that another may be waiting for."""
        return self._started.total()

    def start(self, collective: Collective, route: Route, x: Tensor) -> Arrival:
        key, own = (route.ranks, self._started[route.ranks]), _Post(f'"{route.label}" on {list(x.shape)}', x.clone())
        self._started[route.ranks] += 1
        posts = self._posts.setdefault(key, {})
        for rank, post in posts.items():
            if (post.purpose, post.x.dtype) != (own.purpose, x.dtype):
                raise EngineError(
                    f"Rank {self._rank} is at {own.purpose} of {x.dtype}, "
                    f"and rank {rank} at {post.purpose} of {post.x.dtype}."
                )
        posts[self._rank] = own
        if len(posts) == len(route.ranks):
            del self._posts[key]

        def arrival() -> Tensor | None:
            if len(posts) < len(route.ranks):
                self._rank_status.wait_at(f'"{route.label}"')
                return None
            self._rank_status.go_on()
            return _result(collective, [posts[rank].x for rank in route.ranks], route.ranks.index(self._rank))

        return arrival

    def close(self) -> None:
        self._posts.clear()


def _result(collective: Collective, posted: list[Tensor], member: int) -> Tensor:
    if collective is Collective.SEND:
        return posted[0]
    if collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
        posted = [x.tensor_split(len(posted))[member] for x in posted]
    adds = collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER)
    return reduce(torch.add, posted) if adds else torch.cat(posted)
