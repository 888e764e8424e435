"""Ops, and the programs that replay lists of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

Op = Callable[[], bool | None]
"""Runs one bound kernel or half an exchange. False means that it would have to wait for a rank of this process."""


class Program(ABC):
    """A list of ops, ready to replay."""

    @abstractmethod
    def run(self) -> bool:
        """Run to the end and return True; or return False at an op that must wait, and go on from it next time."""


class OneByOne(Program):
    """Calls each op from Python. It runs any backend's ops."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops
        self._resume_at = 0

    def run(self) -> bool:
        start = self._resume_at
        self._resume_at = 0
        for index in range(start, len(self._ops)):
            if self._ops[index]() is False:
                self._resume_at = index
                return False
        return True
