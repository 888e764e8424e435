"""Residuals of several streams: hyper-connections (MHC, iHC), and a bank of snapshots to attend over."""

from dataclasses import dataclass, replace

from seamline.blocks.block import Weights
from seamline.blocks.norm import RMSNorm
from seamline.blocks.rules import Read, Update, side_of, streams_of
from seamline.errors import CheckpointError
from seamline.executor.stage import Reader, Updater
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Connections, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of

MOST_STREAMS, MOST_ITERATIONS = 16, 1000


@dataclass(frozen=True)
class Hyper(Update):
    """The shape of a model's hyper-connections. As an update, it applies the weights that the read left at the side."""

    streams: int
    eps: float
    output_scale: float = 2.0
    output_eps: float = 0.0
    iterations: int = 0  # of Sinkhorn's; with none, streams do not flow into one another

    def __post_init__(self) -> None:
        if self.streams > MOST_STREAMS or self.iterations > MOST_ITERATIONS:
            raise CheckpointError(
                f"Seamline implements hc_mult up to {MOST_STREAMS}, and hc_sinkhorn_iters up to {MOST_ITERATIONS}."
            )

    @property
    def room(self) -> tuple[int, int]:
        return self.streams, self.streams * (self.streams + 1)

    def weights_in(self, residual: Rows) -> Rows:
        return side_of(residual, self.room[1]).heads(self.streams, self.streams + 1)

    def load(self, hidden: int, loader: Loader) -> Updater:
        def update(residual: Rows, output: Rows, tracer: Tracer) -> None:
            streams = streams_of(residual, self.streams, hidden)
            tracer.kernels.blend(streams, output, self.weights_in(residual), streams)

        return update


@dataclass(frozen=True)
class HyperRead(Read):
    """Each row decides how to blend its streams into the input, and unless it is the `last`, how to update them."""

    at: Weights
    hyper: Hyper
    norm: RMSNorm
    last: bool = False

    def load(self, width: int, loader: Loader) -> Reader:
        at, h, n = self.at, self.hyper, self.hyper.streams
        parts = [n] if self.last else [n, n, n * n] if h.iterations else [n, n]
        mix = loader.matrix(Linear(rows_of((at / "fn").itself(sum(parts), n * width)), role=Role.DECISIVE))
        scales, bias = loader.vector((at / "scale").itself(len(parts))), loader.vector((at / "base").itself(sum(parts)))
        rule = Connections(scales, bias, h.eps, h.output_scale, h.output_eps, h.iterations)
        ones, normalize = loader.constant([1.0] * (n * width)), self.norm.load(width, loader)

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            normed, mixes, reading = (tracer.like(residual, size) for size in (n * width, sum(parts), n))
            tracer.kernels.rms_norm(residual.columns(0, n * width), ones, self.norm.eps, normed)
            tracer.kernels.matmul(normed, mix, mixes)
            tracer.kernels.connect(mixes, rule, reading, None if self.last else h.weights_in(residual))
            _blend(residual, reading, normalize, out, tracer)

        return read


@dataclass(frozen=True)
class MeanRead(Read):
    streams: int
    norm: Read

    def load(self, width: int, loader: Loader) -> Reader:
        equal, normalize = loader.constant([1 / self.streams] * self.streams), self.norm.load(width, loader)

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            weights = tracer.like(residual, self.streams)
            tracer.kernels.fill(weights, equal)
            _blend(residual, weights, normalize, out, tracer)

        return read


@dataclass(frozen=True)
class SnapshotRead(Read):
    """Attention over depth: the first `streams` are normed to be scored, and blended as they are."""

    streams: int
    score_norm: RMSNorm
    score: Weights
    norm: Read

    def load(self, width: int, loader: Loader) -> Reader:
        n, score_norm, normalize = self.streams, self.score_norm.load(width, loader), self.norm.load(width, loader)
        score = loader.matrix(Linear(rows_of(self.score.weight(1, width)), role=Role.DECISIVE))

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            # As wide as the residual, so that stages with any number of snapshots share one buffer.
            normed, weights = streams_of(tracer.like(residual, residual.width), n, width), tracer.like(residual, n)
            score_norm(streams_of(residual, n, width), normed, tracer)
            tracer.kernels.matmul(normed, replace(score, data=score.data.expand(n, -1)), weights.heads(n, 1))
            tracer.kernels.softmax(weights)
            _blend(residual, weights, normalize, out, tracer)

        return read


def _blend(residual: Rows, weights: Rows, normalize: Reader, out: Rows, tracer: Tracer) -> None:
    streams = streams_of(residual, weights.width, out.width)
    tracer.kernels.blend(streams, None, weights.heads(1, weights.width), out.heads(1, out.width))
    normalize(out, out, tracer)
