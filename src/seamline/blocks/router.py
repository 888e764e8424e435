"""A MoE's router: which experts a row goes to, and with what weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from seamline.blocks.block import Weights
from seamline.errors import CheckpointError
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Activation, Routing, Rows
from seamline.loading.loader import Linear, Loader, Role, rows_of

Route = Callable[[Rows, Tracer], tuple[Rows, Rows]]
"""From x to the ids and weights of its experts, each [rows, k]."""


@dataclass(frozen=True)
class Router:
    at: Weights
    experts: int
    routing: Routing
    bias: Weights | None = None  # the tensor that steers the choice
    cap: float = 0.0  # a soft limit on the logits

    def __post_init__(self) -> None:
        r = self.routing
        size, odd = divmod(self.experts, r.groups)
        if odd or r.top_groups > r.groups or r.group_best > size or r.k > r.top_groups * size:
            raise CheckpointError(
                f"The config asks for {r.k} of {self.experts} experts from the best {r.top_groups} of {r.groups} "
                "equal groups, which cannot be done. Correct config.json."
            )

    def load(self, hidden: int, loader: Loader) -> Route:
        capped = Activation("identity", gated=False, cap=self.cap) if self.cap > 0 else None
        weights = rows_of(self.at.weight(self.experts, hidden))
        classify = loader.matrix(Linear(weights, activation=capped, role=Role.DECISIVE))
        routing = replace(self.routing, bias=loader.vector(self.bias.itself(self.experts)) if self.bias else None)

        def route(x: Rows, tracer: Tracer) -> tuple[Rows, Rows]:
            logits = tracer.like(x, self.experts)
            ids, weights = tracer.like(x, routing.k, "int32"), tracer.like(x, routing.k)
            tracer.kernels.matmul(x, classify, logits)
            tracer.kernels.route(logits, routing, ids, weights)
            return ids, weights

        return route
