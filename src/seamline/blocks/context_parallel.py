"""What every kind of cached attention shares: its placement, and getting new keys into each CP rank's cache."""

from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.placement import Group, Placement

KEYS = "new keys"


def attention_placement(layout: Layout, batch: Batch) -> Placement:
    """Heads are shared over attention TP. Where CP ranks all compute the same rows, they are replicas."""
    return Placement(layout.attention_span(batch), layout.attention_tp)


def key_exchanges(layout: Layout, batch: Batch, *widths: int) -> tuple[Exchange, ...]:
    """`widths` are those of the attention TP ranks' entries, or the one that all have."""
    exchange = Exchange(KEYS, Collective.ALL_GATHER, _same_heads(layout), Wire(max(widths)), widths)
    return (exchange,) if batch is Batch.CP_PREFILL else ()


def for_whole_group(entries: Rows, tracer: Tracer) -> Rows:
    """The cache entries of all the DP group's rows, home-major, given those of the rows that this rank attends for."""
    if tracer.batch is Batch.WHOLE:
        return entries
    ranks = tracer.layout.dp_group_ranks
    gathered = tracer.buffer(ranks, entries.width)
    edges = tracer.tables.edges(ranks)[:: tracer.layout.attention_tp]
    tracer.all_gather(KEYS, _same_heads(tracer.layout), entries, edges, gathered)
    return gathered


def _same_heads(layout: Layout) -> Group:
    return Group(layout.attn_cp_size, stride=layout.attention_tp)
