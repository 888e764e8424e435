"""The bytes that a replica's ranks hand to the transport in one step, from the plan and the descriptor alone.

A row lies on every rank of its block of `span`, so each exchange costs a fixed number of bytes for each row, wherever
its home is. A step then takes a few multiplications, however many ranks and layers there are.
"""

from collections import Counter
from dataclasses import dataclass, field

from seamline import _native
from seamline.advice.plan_cost import PlanCost, RowExchange, cost_plan
from seamline.advice.shard_sizes import ShardContents, ShardSizes
from seamline.blocks.decoder import Decoder
from seamline.executor.descriptor import StepDescriptor
from seamline.executor.homes import batch_of
from seamline.loading.precision import Precision
from seamline.planning.declarations import ITEM_BYTES, Collective
from seamline.planning.layout import BatchKind
from seamline.planning.plan import Plan


@dataclass(frozen=True)
class _Rates:
    per_row: Counter[Collective] = field(default_factory=Counter)
    per_draw: Counter[Collective] = field(default_factory=Counter)
    per_step: Counter[Collective] = field(default_factory=Counter)


class Traffic:
    """Exact, except that routing decides the size of an expert dispatch and its combine: those count as expected."""

    def __init__(self, decoder: Decoder, plan: Plan, precision: Precision) -> None:
        self._plan, self._plan_cost = plan, cost_plan(ShardSizes(decoder, precision), plan)
        self._rates: dict[tuple[BatchKind, tuple[int, int] | None], _Rates] = {}

    def of(self, descriptor: StepDescriptor) -> Counter[Collective]:
        total = self._rates_of(BatchKind.WHOLE, descriptor.layers).per_step.copy()
        for segments in filter(None, descriptor.groups):
            rates = self._rates_of(batch_of(segments, self._plan_cost.layout), descriptor.layers)
            rows, draws = (
                sum(len(each.tokens) for each in segments),
                sum(len(each.sample_requests) for each in segments),
            )
            for count, sizes in ((rows, rates.per_row), (draws, rates.per_draw)):
                for collective, size in sizes.items():
                    total[collective] += count * size
        return total

    def _rates_of(self, batch: BatchKind, layers: tuple[int, int] | None) -> _Rates:
        if (batch, layers) not in self._rates:
            running, planned = self._plan.running(layers), self._plan.stages[batch]
            stages = {index for index, stage in enumerate(planned) if stage.declaration.layer in running}
            self._rates[batch, layers] = _rates(self._plan_cost, batch, stages)
        return self._rates[batch, layers]


def _rates(plan_cost: PlanCost, batch: BatchKind, stages: set[int]) -> _Rates:
    rates, layout = _Rates(), plan_cost.layout
    for stage_cost in plan_cost.stage_costs[batch]:
        count = len(stages.intersection(stage_cost.stages))
        for move in stage_cost.row_exchanges:
            sizes = rates.per_draw if move.selected else rates.per_row
            sizes[move.exchange.collective] += count * _bytes_per_row(move)
        for fetch in stage_cost.fetches:
            offered = sum(_packed_bytes(fetch.shards.of(rank)) for rank in range(layout.tp_size))
            rates.per_step[fetch.exchange.collective] += count * layout.lanes * offered
    return rates


def _bytes_per_row(move: RowExchange) -> int:
    """Over all the ranks that hold the row."""
    wire = move.exchange.wire
    widths = move.exchange.widths or (wire.width,)
    columns = sum(widths[rank % len(widths)] for rank in range(move.span))
    return round(move.copies * columns * ITEM_BYTES[wire.dtype])


def _packed_bytes(holding: ShardContents) -> int:
    """Experts travel as the compiled kernels have packed them, padding included."""
    return sum(
        stack.members * _native.Packing(stack.format, stack.outputs, stack.inputs, stack.grain, stack.gated).bytes
        for stack in holding.experts
    )
