"""How a stage reads its input from the residual, and how its output updates it.

A row of the residual is one or more streams as wide as the model, and then a side, where a rule may leave something
for the next. All of it travels as one value, so no kind of residual needs anything of the planner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from seamline.executor.stage import Reader, ScaledAdd, Updater
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Loader


class Rule:
    @property
    def plain(self) -> bool:
        """Whether it loads as a `NormRead` or a `ScaledAdd`, which a fusion can take over."""
        return False


class Read(Rule, ABC):
    @abstractmethod
    def load(self, width: int, loader: Loader) -> Reader: ...

    def width(self, hidden: int) -> int:
        return hidden


class Update(Rule, ABC):
    @abstractmethod
    def load(self, hidden: int, loader: Loader) -> Updater: ...

    @property
    def room(self) -> tuple[int, int]:
        """The streams and the columns of side that it needs."""
        return 1, 0

    @property
    def after_tap(self) -> Callable[[Rows, Tracer], None] | None:
        """A last change to the residual, which does not count as the layer's output."""
        return None


def streams_of(residual: Rows, count: int, hidden: int) -> Rows:
    return residual.columns(0, count * hidden).heads(count, hidden)


def side_of(residual: Rows, width: int) -> Rows:
    return residual.columns(residual.width - width, residual.width)


def as_float32(output: Rows, out: Rows, tracer: Tracer) -> None:
    tracer.kernels.fill(out)
    tracer.kernels.add(output, out)


@dataclass(frozen=True)
class Add(Update):
    scale: float = 1.0
    into: range = range(1)  # of the streams

    @property
    def plain(self) -> bool:
        return self.into == range(1)

    @property
    def room(self) -> tuple[int, int]:
        return self.into.stop, 0

    def load(self, hidden: int, loader: Loader) -> Updater:
        def update(residual: Rows, output: Rows, tracer: Tracer) -> None:
            for stream in self.into:
                tracer.kernels.add(output, residual.columns(stream * hidden, (stream + 1) * hidden), self.scale)

        return ScaledAdd(self.scale) if self.plain else update


@dataclass(frozen=True)
class NormThenAdd(Update):
    norm: Read

    def load(self, hidden: int, loader: Loader) -> Updater:
        normalize = self.norm.load(hidden, loader)

        def update(residual: Rows, output: Rows, tracer: Tracer) -> None:
            normed = tracer.like(output, hidden)
            as_float32(output, normed, tracer)
            normalize(normed, normed, tracer)
            tracer.kernels.add(normed, residual.columns(0, hidden))

        return update


@dataclass(frozen=True)
class SetAside(Update):
    """The output is not added to the streams: it is the next stage's input."""

    columns: int

    @property
    def room(self) -> tuple[int, int]:
        return 1, self.columns

    def load(self, hidden: int, loader: Loader) -> Updater:
        return lambda residual, output, tracer: as_float32(output, side_of(residual, self.columns), tracer)


@dataclass(frozen=True)
class ReadAside(Read):
    columns: int
    norm: Read | None

    def width(self, hidden: int) -> int:
        return self.columns

    def load(self, width: int, loader: Loader) -> Reader:
        normalize = self.norm.load(width, loader) if self.norm else lambda x, out, tracer: tracer.kernels.take(x, out)
        return lambda residual, out, tracer: normalize(side_of(residual, width), out, tracer)
