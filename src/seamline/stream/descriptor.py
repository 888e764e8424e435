"""The step descriptor: all that the scheduler tells the ranks. Every run-time choice is a function of it."""

from dataclasses import dataclass

from seamline.kernels.sampling import Draw


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one request."""

    tokens: list[int]
    start: int  # the position of the first
    pages: list[int]  # the request's cache pages in its DP group, up to the last token's
    state: int  # its slot for recurrent state in its DP group
    draws: list[Draw]  # for the rows that need logits, by ascending position
    restore: int | None = None  # a slot to copy into `state` before the step
    save: int | None = None  # a slot to copy `state` into after it
    adapter: int = 0  # counted from 1 in --lora-paths; 0 is the base model


@dataclass(slots=True)
class Descriptor:
    """One step of one replica. Its answer is one `Drawn` for each draw, by group, then segment, then position.

    A split prefill is sent once for each run of `layers`, in order and otherwise unchanged. Other steps may come
    between, but no second split prefill. Only the first run restores, and only the last saves and answers the draws.
    """

    groups: list[list[Segment]]  # one list for each attention DP group; empty where it is idle
    layers: tuple[int, int] | None = None  # half-open
