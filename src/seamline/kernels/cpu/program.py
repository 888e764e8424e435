"""Replays a list of ops from C++."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from seamline import _native
from seamline.kernels.program import OneByOne, Op


class CpuProgram(OneByOne):
    """Replays each stretch of native ops in one call to C++, and calls any others from Python in between."""

    def __init__(self, ops: Sequence[Op], pool: _native.Pool) -> None:
        steps: list[Op] = []
        for native, alike in groupby(ops, key=lambda op: isinstance(op, _native.Op)):
            stretch = list(alike)
            steps += [_native.Program(pool, stretch)] if native else stretch
        super().__init__(steps)
        self._kinds = [op.kind for op in ops if isinstance(op, _native.Op)]

    def start_profile(self) -> None:
        """Time every native op from now on, starting from zero."""
        for stretch in self._stretches():
            stretch.start_profile()

    def profile(self) -> dict[str, float]:
        """The seconds spent in each kind of native op since `start_profile`, the most first."""
        totals: defaultdict[str, float] = defaultdict(float)
        seconds = (spent for stretch in self._stretches() for spent in stretch.seconds())
        for kind, spent in zip(self._kinds, seconds, strict=False):
            totals[kind] += spent
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def _stretches(self) -> list[_native.Program]:
        return [step for step in self._ops if isinstance(step, _native.Program)]
