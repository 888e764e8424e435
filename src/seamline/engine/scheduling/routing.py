"""Chooses the DP group for a new request, by cached prefix and by load."""

from collections.abc import Sequence

from seamline.engine.requests.request import Request
from seamline.engine.scheduling.dp_group import DPGroup

MAX_IMBALANCE = 4  # a cached prefix is worth joining a group with this many requests more than the least loaded


def route(request: Request, groups: Sequence[DPGroup]) -> DPGroup:
    """Of the groups that are not overloaded, the one with the longest cached prefix. A tie goes to the least loaded."""
    if len(groups) == 1:
        return groups[0]

    def preference(group: DPGroup) -> tuple[int, int]:
        return group.pool.num_cached_tokens(request.keys, request.first_needed), -group.num_requests

    max_requests = min(group.num_requests for group in groups) + MAX_IMBALANCE
    candidates = [group for group in groups if group.num_requests <= max_requests]
    return max(candidates, key=preference)
