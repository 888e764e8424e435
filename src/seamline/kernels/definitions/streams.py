"""Kernels for models that keep several streams of the residual, as hyper-connections do."""

import torch
from torch import Tensor

from seamline.kernels.interface import KernelSet, kernel
from seamline.kernels.operands import Connections, Rows
from seamline.kernels.reference.rows import indices_along, live, write_live


class ResidualStreams(KernelSet):
    @kernel
    def softmax(self, x: Rows) -> None:
        """Softmax in place, over a few columns."""
        write_live(x, live(x).softmax(-1))

    @kernel
    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        """`out[i] = weights[i] @ x[i]` over x's heads, with the sum `plus` as one more. `out` may be `x`."""
        streams = live(x)
        if plus is not None:
            streams = torch.cat([streams, live(plus).float()[:, None]], 1)
        write_live(out, live(weights) @ streams)

    @kernel
    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        """The `blend` weights of hyper-connections over n streams: `reading` [rows, n] and `writing` [rows, n, n + 1].

        `mixes` has n logits for reading, then any n for the output, then any n * n from stream to stream. Without
        the last, each stream stays itself.
        """
        n = reading.width
        part_of_column = (indices_along(mixes.data, 1) // n).clamp(max=2)
        logits = live(mixes) * rule.scales[part_of_column] + rule.bias
        write_live(reading, logits[:, :n].sigmoid() + rule.eps)
        if writing is None:
            return
        if mixes.width > 2 * n:
            flow = _sinkhorn(logits[:, 2 * n :].unflatten(1, (n, n)), rule.iterations, rule.eps)
        else:
            flow = torch.eye(n, device=logits.device)
        output_weights = rule.output_scale * logits[:, n : 2 * n, None].sigmoid() + rule.output_eps
        write_live(writing.columns(0, n), flow.mT)
        write_live(writing.columns(n, n + 1), output_weights)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """A doubly stochastic matrix [from, to]: its columns are made to sum to 1, then its rows, and so on in turn."""
    flow = logits.softmax(-1) + eps
    for half_iteration in range(2 * iterations - 1):
        axis = -1 if half_iteration % 2 else -2
        flow = flow / (flow.sum(axis, keepdim=True) + eps)
    return flow
