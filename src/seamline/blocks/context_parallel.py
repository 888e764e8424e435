"""What every kind of cached attention shares: its placement, and getting new keys into each CP rank's cache."""

from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.planning.declarations import Collective, Exchange, Wire
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.placement import Group, Placement
from seamline.planning.shared_work import CacheWrite

KEYS = "new keys"


def attention_placement(layout: Layout, batch: BatchKind) -> Placement:
    """Heads are divided over attention TP. Where CP ranks all compute the same rows, they are replicas."""
    return Placement(layout.attention_span(batch), addends=layout.attention_tp)


def declare_cache_write(layout: Layout, batch: BatchKind, entry_widths: tuple[int, ...]) -> CacheWrite:
    """`entry_widths` has the width of one token's cache entry on each attention TP rank, or one width for all."""
    if batch is BatchKind.WHOLE:
        return CacheWrite()
    same_heads = Group(layout.attn_cp_size, stride=layout.attention_tp)
    return CacheWrite(Exchange(KEYS, Collective.ALL_GATHER, same_heads, Wire(max(entry_widths)), entry_widths))


def gather_cache_entries(entries: Rows, tracer: Tracer) -> Rows:
    """The entries of all the DP group's rows in home order, given those of the rows that this rank attends for."""
    all_gather = tracer.declared(CacheWrite).all_gather
    if all_gather is None:
        return entries
    span = tracer.layout.dp_group_ranks
    homes_per_member = span // all_gather.group.size
    gathered = tracer.buffer(span, entries.width)
    tracer.all_gather(all_gather, entries, tracer.tables.edges(span)[::homes_per_member], gathered)
    return gathered
