"""The sizes to which steps are padded where shapes must be fixed. Each bucket is traced, and captured, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from seamline.executor.descriptor import StepDescriptor
from seamline.executor.homes import Homes, batch_of
from seamline.kernels.operands import PAGE_TOKENS
from seamline.planning.layout import Batch, Layout

LEAST_REACH, REACH_GROWTH = 256, 4


@dataclass(frozen=True)
class Bucket:
    """A function of the descriptor alone, so all ranks have the same, and with it equally large buffers."""

    home_rows: int  # no rank is home to more
    reach: int  # no request has more tokens


def bucket_of(descriptor: StepDescriptor, all_homes: Sequence[Homes]) -> Bucket:
    rows = max(stop - start for homes in all_homes for start, stop in pairwise(homes.edges))
    pages = max((len(segment.pages) for segments in descriptor.groups for segment in segments), default=0)
    reach = LEAST_REACH
    while reach < pages * PAGE_TOKENS:
        reach *= REACH_GROWTH
    return Bucket(padded_rows(rows), reach)


def fullest_bucket(group_rows: int, layout: Layout) -> Bucket:
    """That of a step with all the rows that a DP group may have, evenly spread over its lanes and ranks."""
    return Bucket(padded_rows(-(-group_rows // (layout.lanes * layout.dp_group_ranks))), LEAST_REACH)


def is_plain(descriptor: StepDescriptor, layout: Layout) -> bool:
    """Whether every rank runs its bucket's one ordinary recording, which has no work for the host.

    Only such a step is replayed as a graph: NCCL needs all members of a collective to capture and replay it together.
    """
    whole = all(batch_of(segments, layout) is Batch.WHOLE for segments in descriptor.groups)
    tapped = any(segment.taps for segments in descriptor.groups for segment in segments)
    return whole and not tapped and not descriptor.layers


def padded_rows(rows: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, ...: less than a third of a bucket is padding."""
    step = 1 << max(0, rows.bit_length() - 2)
    return max(1, rows + -rows % step)
