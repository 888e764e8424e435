"""Copies the hidden states that a step's segments ask for. Each row is answered once, by its home."""

from seamline.kernels.operands import Rows
from seamline.stream.homes import Homes


class Capture:
    """One lane of one rank. Only a step that asks for a tap runs a trace that calls it."""

    def __init__(self, rank: int) -> None:
        """`rank` counts within the pipeline part."""
        self._rank = rank
        self._edges: list[int] = []
        self._asked: dict[int, list[tuple[int, int]]] = {}  # by tap: home rows, and their places in the answer
        self.answers: list[tuple[int, bytes]] = []

    def begin(self, homes: Homes) -> None:
        self._edges, self._asked, self.answers = homes.edges, {}, []
        first, stop = homes.edges[self._rank : self._rank + 2]
        for row, answer, tap in homes.tapped:
            if first <= row < stop:
                self._asked.setdefault(tap, []).append((row - first, answer))

    def copy(self, tap: int, complete: Rows, span: int) -> None:
        """`complete` has the rows of this rank's block of `span` ranks."""
        if asked := self._asked.get(tap):
            edges, rank = self._edges, self._rank
            first, stop = (edge - edges[rank - rank % span] for edge in edges[rank : rank + 2])
            home = complete.data[first:stop].cpu().numpy()
            self.answers += [(answer, home[row].tobytes()) for row, answer in asked]
