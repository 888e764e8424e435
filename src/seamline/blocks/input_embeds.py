"""Rules that bring in the rows which come with a step's descriptor: a picture's features, or what feeds a draft.

Every rank has the descriptor, and an update runs on the complete residual. So these rows count once on any layout,
and need no exchange.
"""

from collections.abc import Callable
from dataclasses import dataclass

from seamline.blocks.rules import Read, Update, side_of
from seamline.executor.stage import Reader, ScaledAdd, Updater
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Loader


def _given(width: int, tracer: Tracer) -> Rows:
    return tracer.tables.input_embeds(tracer.layout.residual_span(tracer.batch), width)


@dataclass(frozen=True)
class AddFeatures(Update):
    """Adds the output, and then one of a picture's `count` features.

    As in transformers, the first is part of the embedding, and the others are no part of a layer's hidden state.
    """

    hidden: int
    which: int
    count: int

    def load(self, hidden: int, loader: Loader) -> Updater:
        def embed(residual: Rows, output: Rows, tracer: Tracer) -> None:
            ScaledAdd()(residual, output, tracer)
            self._add(residual, tracer)

        return ScaledAdd() if self.which else embed

    @property
    def after_tap(self) -> Callable[[Rows, Tracer], None] | None:
        return self._add if self.which else None

    def _add(self, residual: Rows, tracer: Tracer) -> None:
        features = _given(self.count * self.hidden, tracer).split(*[self.hidden] * self.count)
        ScaledAdd()(residual, features[self.which], tracer)


@dataclass(frozen=True)
class NextNEntry(Update):
    """Sets aside the embedding and the given hidden state, each normed, for a projection to join."""

    hidden: int
    embedding_norm: Read
    hidden_norm: Read

    @property
    def room(self) -> tuple[int, int]:
        return 1, 2 * self.hidden

    def load(self, hidden: int, loader: Loader) -> Updater:
        norms = [norm.load(hidden, loader) for norm in (self.embedding_norm, self.hidden_norm)]

        def update(residual: Rows, embedding: Rows, tracer: Tracer) -> None:
            halves = side_of(residual, 2 * hidden).split(hidden, hidden)
            for norm, rows, half in zip(norms, (embedding, _given(hidden, tracer)), halves, strict=True):
                norm(rows, half, tracer)

        return update


@dataclass(frozen=True)
class EagleEntry(Update):
    """A given row is [the target's taps | the draft's own hidden state], of which one is zero.

    The draft's own begins the stream. The normed embedding and the taps are set aside, in that order.
    """

    hidden: int
    taps: int  # their width together
    embedding_norm: Read

    @property
    def room(self) -> tuple[int, int]:
        return 1, self.hidden + self.taps

    def load(self, hidden: int, loader: Loader) -> Updater:
        normalize = self.embedding_norm.load(hidden, loader)

        def update(residual: Rows, embedding: Rows, tracer: Tracer) -> None:
            taps, own = _given(self.taps + hidden, tracer).split(self.taps, hidden)
            stream, normed, aside = residual.split(hidden, hidden, self.taps)
            tracer.kernels.take(own, stream)
            normalize(embedding, normed, tracer)
            tracer.kernels.take(taps, aside)

        return update


@dataclass(frozen=True)
class EagleRead(Read):
    """The embedding that `EagleEntry` set aside, beside the normed stream."""

    norm: Read

    def width(self, hidden: int) -> int:
        return 2 * hidden

    def load(self, width: int, loader: Loader) -> Reader:
        hidden = width // 2
        normalize = self.norm.load(hidden, loader)

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            tracer.kernels.take(residual.columns(hidden, width), out.columns(0, hidden))
            normalize(residual, out.columns(hidden, width), tracer)

        return read
