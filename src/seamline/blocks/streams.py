"""Residuals of several streams: hyper-connections (MHC, iHC), and a bank of snapshots to attend over."""

from dataclasses import dataclass, replace

from seamline.blocks.block import WeightPath
from seamline.blocks.norm import RMSNorm
from seamline.blocks.rules import ReadRule, ResidualShape, UpdateRule, side_of, streams_of
from seamline.errors import CheckpointError
from seamline.executor.stage import Reader, Updater
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Connections, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of

MAX_STREAMS = 16
MAX_ITERATIONS = 1000


@dataclass(frozen=True)
class Hyper(UpdateRule):
    """A model's hyper-connections. As an update, it applies the weights that `HyperRead` left in the side columns."""

    streams: int
    eps: float
    output_scale: float = 2.0
    output_eps: float = 0.0
    iterations: int = 0  # of Sinkhorn's; with none, streams do not flow into one another

    def __post_init__(self) -> None:
        if self.streams > MAX_STREAMS or self.iterations > MAX_ITERATIONS:
            raise CheckpointError(
                f"Seamline implements hc_mult up to {MAX_STREAMS}, and hc_sinkhorn_iters up to {MAX_ITERATIONS}."
            )

    @property
    def residual_shape(self) -> ResidualShape:
        return ResidualShape(self.streams, side_columns=self.streams * (self.streams + 1))

    def update_weights(self, residual: Rows) -> Rows:
        """[rows, streams, streams + 1]: what each stream takes of every stream and of the stage's output."""
        side = side_of(residual, self.residual_shape.side_columns)
        return side.heads(self.streams, self.streams + 1)

    def load(self, hidden: int, loader: Loader) -> Updater:
        def update(residual: Rows, output: Rows, tracer: Tracer) -> None:
            streams = streams_of(residual, self.streams, hidden)
            tracer.kernels.blend(streams, output, self.update_weights(residual), streams)

        return update


@dataclass(frozen=True)
class HyperRead(ReadRule):
    """Each row decides how to blend its streams into the input, and unless it is the `last`, how to update them."""

    at: WeightPath
    hyper: Hyper
    norm: RMSNorm
    last: bool = False

    def _coefficient_counts(self) -> list[int]:
        """How many a row needs to read the streams, to add the output to them, and to mix them with one another."""
        streams = self.hyper.streams
        if self.last:
            return [streams]
        if self.hyper.iterations:
            return [streams, streams, streams * streams]
        return [streams, streams]

    def load(self, width: int, loader: Loader) -> Reader:
        at, hyper = self.at, self.hyper
        all_streams_width = hyper.streams * width
        counts = self._coefficient_counts()
        num_coefficients = sum(counts)

        weight = (at / "fn").itself(num_coefficients, all_streams_width)
        coefficients_proj = loader.matrix(Linear(rows_of(weight), role=Role.DECISIVE))
        scales = loader.vector((at / "scale").itself(len(counts)))
        bias = loader.vector((at / "base").itself(num_coefficients))
        connections = Connections(scales, bias, hyper.eps, hyper.output_scale, hyper.output_eps, hyper.iterations)
        ones = loader.constant([1.0] * all_streams_width)  # the norm before the projection has no weight
        normalize = self.norm.load(width, loader)

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            normed = tracer.like(residual, all_streams_width)
            coefficients = tracer.like(residual, num_coefficients)
            read_weights = tracer.like(residual, hyper.streams)
            update_weights = None if self.last else hyper.update_weights(residual)
            tracer.kernels.rms_norm(residual.columns(0, all_streams_width), ones, self.norm.eps, normed)
            tracer.kernels.matmul(normed, coefficients_proj, coefficients)
            tracer.kernels.connect(coefficients, connections, read_weights, update_weights)
            _blend_and_norm(residual, read_weights, normalize, out, tracer)

        return read


@dataclass(frozen=True)
class MeanRead(ReadRule):
    """The norm of the streams' mean."""

    streams: int
    norm: ReadRule

    def load(self, width: int, loader: Loader) -> Reader:
        equal_weights = loader.constant([1 / self.streams] * self.streams)
        normalize = self.norm.load(width, loader)

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            weights = tracer.like(residual, self.streams)
            tracer.kernels.fill(weights, equal_weights)
            _blend_and_norm(residual, weights, normalize, out, tracer)

        return read


@dataclass(frozen=True)
class SnapshotRead(ReadRule):
    """Attention over depth: the first `streams` are normed to be scored, and blended as they are."""

    streams: int
    score_norm: RMSNorm
    score: WeightPath
    norm: ReadRule

    def load(self, width: int, loader: Loader) -> Reader:
        score_norm = self.score_norm.load(width, loader)
        normalize = self.norm.load(width, loader)
        score_proj = loader.matrix(Linear(rows_of(self.score.weight(1, width)), role=Role.DECISIVE))

        def read(residual: Rows, out: Rows, tracer: Tracer) -> None:
            # As wide as the residual, so that stages with any number of snapshots share one buffer.
            scratch = tracer.like(residual, residual.width)
            normed = streams_of(scratch, self.streams, width)
            weights = tracer.like(residual, self.streams)
            score_norm(streams_of(residual, self.streams, width), normed, tracer)
            for_each_stream = replace(score_proj, data=score_proj.data.expand(self.streams, -1))
            tracer.kernels.matmul(normed, for_each_stream, weights.heads(self.streams, 1))
            tracer.kernels.softmax(weights)
            _blend_and_norm(residual, weights, normalize, out, tracer)

        return read


def _blend_and_norm(residual: Rows, weights: Rows, normalize: Reader, out: Rows, tracer: Tracer) -> None:
    """`out` is the norm of the first streams' sum, with `weights` [rows, streams]."""
    streams = streams_of(residual, weights.width, out.width)
    tracer.kernels.blend(streams, None, weights.heads(1, weights.width), out.heads(1, out.width))
    normalize(out, out, tracer)
