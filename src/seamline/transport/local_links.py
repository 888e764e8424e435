"""Collectives between ranks that take turns in one process, on one device. They need no native code.

Like NCCL, they need all members to use one order and equal shapes. Where NCCL would hang, they raise an error.
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from seamline.errors import EngineError
from seamline.planning.declarations import Collective
from seamline.transport.interface import Route
from seamline.transport.padded import Links, Wait
from seamline.transport.status_table import RankStatus


@dataclass(frozen=True)
class _Post:
    """What one member has put into a collective."""

    description: str  # the route's label and the tensor's shape, which all members must agree on
    x: Tensor


Posts = dict[tuple[tuple[int, ...], int], dict[int, _Post]]
"""For each group's n-th collective, the post of each member that has started it. A replica's ranks share one."""


class LocalLinks(Links):
    def __init__(self, posts: Posts, rank: int, rank_status: RankStatus) -> None:
        self._posts = posts
        self._rank = rank
        self._rank_status = rank_status
        self._num_started: Counter[tuple[int, ...]] = Counter()  # by group

    @property
    def moves(self) -> int:
        """Grows whenever this rank does something that another may be waiting for."""
        return self._num_started.total()

    def start(self, collective: Collective, route: Route, x: Tensor) -> Wait:
        key = (route.ranks, self._num_started[route.ranks])
        self._num_started[route.ranks] += 1
        own = _Post(f'"{route.label}" on {list(x.shape)}', x.clone())
        posts = self._posts.setdefault(key, {})
        for rank, post in posts.items():
            if post.description != own.description or post.x.dtype != x.dtype:
                raise EngineError(
                    f"Rank {self._rank} is at {own.description} of {x.dtype}, "
                    f"and rank {rank} at {post.description} of {post.x.dtype}."
                )
        posts[self._rank] = own
        if len(posts) == len(route.ranks):
            del self._posts[key]  # each member's `wait` still holds them

        def wait() -> Tensor | None:
            if len(posts) < len(route.ranks):
                self._rank_status.wait_at(f'"{route.label}"')
                return None
            self._rank_status.go_on()
            sent = [posts[rank].x for rank in route.ranks]
            return _result(collective, sent, route.ranks.index(self._rank))

        return wait

    def close(self) -> None:
        self._posts.clear()


def _result(collective: Collective, sent: list[Tensor], member: int) -> Tensor:
    """What one member gets, given what each has sent."""
    if collective is Collective.SEND:
        return sent[0]
    if collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
        sent = [x.tensor_split(len(sent))[member] for x in sent]
    if collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
        return reduce(torch.add, sent)
    return torch.cat(sent)
