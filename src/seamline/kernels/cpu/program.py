"""Replays a list of ops from C++."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from seamline import _native
from seamline.kernels.program import OneByOne, Op


class CpuProgram(OneByOne):
    """Replays each run of native ops in one call to C++, and calls any others from Python in between."""

    def __init__(self, ops: Sequence[Op], pool: _native.Pool) -> None:
        calls: list[Op] = []
        for is_native, run in groupby(ops, key=lambda op: isinstance(op, _native.Op)):
            if is_native:
                calls.append(_native.Program(pool, list(run)))
            else:
                calls.extend(run)
        super().__init__(calls)
        self._native_programs = [call for call in calls if isinstance(call, _native.Program)]
        self._kinds = [op.kind for op in ops if isinstance(op, _native.Op)]

    def start_profile(self) -> None:
        """Time every native op from now on, starting from zero."""
        for program in self._native_programs:
            program.start_profile()

    def profile(self) -> dict[str, float]:
        """The seconds spent in each kind of native op since `start_profile`, the most first."""
        seconds_by_op: list[float] = []
        for program in self._native_programs:
            seconds_by_op += program.seconds()
        totals: defaultdict[str, float] = defaultdict(float)
        for kind, seconds in zip(self._kinds, seconds_by_op, strict=False):
            totals[kind] += seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))
