"""What every kind of cached attention shares: its placement, and getting new keys into each CP rank's cache."""

from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.placement import Group, Placement
from seamline.stream.microbatch import Microbatch

KEYS = "new keys"


def attention_placement(layout: Layout, batch: Batch) -> Placement:
    """Heads are shared over attention TP. Where CP ranks all compute the same rows, they are replicas."""
    return Placement(layout.attention_span(batch), layout.attention_tp)


def key_exchanges(layout: Layout, batch: Batch, *widths: int) -> tuple[Exchange, ...]:
    """`widths` are those of the attention TP ranks' entries, or the one that all have."""
    exchange = Exchange(KEYS, Collective.ALL_GATHER, _same_heads(layout), Wire(max(widths)), widths)
    return (exchange,) if batch is Batch.CP_PREFILL else ()


def for_whole_group(entries: Rows, step: Microbatch) -> Rows:
    """The cache entries of all the DP group's rows, home-major, given those of the rows that this rank attends for."""
    if step.batch is Batch.WHOLE:
        return entries
    ranks = step.layout.dp_group_ranks
    gathered = step.buffer(ranks, entries.width)
    edges = step.tables.edges(ranks)[:: step.layout.attention_tp]
    step.all_gather(KEYS, _same_heads(step.layout), entries, edges, gathered)
    return gathered


def _same_heads(layout: Layout) -> Group:
    return Group(layout.attn_cp_size, stride=layout.attention_tp)
