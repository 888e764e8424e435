"""`--moe-a2a-backend alltoall`: a row travels once to each rank that has any of its experts, and returns as a sum."""

from dataclasses import replace

from seamline.blocks.experts import ExpertInputs, LoadedExperts
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.planning.shared_work import Dispatch, RoutedExperts


def dispatch_and_combine(inputs: ExpertInputs, experts: LoadedExperts, declared: RoutedExperts, tracer: Tracer) -> Rows:
    """For each of this rank's rows, the sum of its experts' outputs over the group."""
    dispatch = declared.dispatch
    assert dispatch
    kernels, group = tracer.kernels, dispatch.send.group
    hidden = dispatch.combine.wire.width

    # List the rows for each member in turn. A row goes to at most k members, and to none twice.
    experts_by_member = [declared.shard_of(member).experts for member in group.of(tracer.rank)]
    max_sent = len(inputs.x.data) * min(dispatch.top_k, group.size)
    source_rows = tracer.integers(max_sent)
    sent_edges, sent_count = tracer.routed_edges(group.size)
    kernels.dispatch(inputs.ids, experts_by_member, source_rows, sent_edges)

    sent = tracer.buffer_with_count(max_sent, sent_count, dispatch.send.wire.width)
    x_field, ids_field, weights_field, adapter_field = sent.split(*dispatch.fields)
    kernels.take(inputs.x, x_field, index=source_rows)
    kernels.take(inputs.ids, ids_field.as_integers(), index=source_rows)
    kernels.take(inputs.weights, weights_field, index=source_rows)
    if dispatch.with_adapter_id:
        assert inputs.x.adapters is not None
        adapter_ids = Rows(inputs.x.adapters[:, None], inputs.x.count)
        kernels.take(adapter_ids, adapter_field.as_integers(), index=source_rows)

    received_edges, received_count = tracer.routed_edges(group.size)
    received = tracer.buffer_with_count(tracer.rows.capacity(group.extent), received_count, sent.width)
    tracer.all_to_all(dispatch.send, sent, sent_edges, received, received_edges)

    sums = tracer.addend_like(received, hidden)
    kernels.finalize(experts.run(_unpack(received, dispatch), tracer), None, sums)

    # The sums come back in the order in which their rows went.
    returned = tracer.addend_like(sent, hidden)
    returned_edges = tracer.integers(group.size + 1)
    tracer.all_to_all(dispatch.combine, sums, received_edges, returned, returned_edges)

    out = tracer.addend_like(inputs.x, hidden)
    kernels.fill(out)
    kernels.add(returned, out, index=source_rows)
    return out


def _unpack(received: Rows, dispatch: Dispatch) -> ExpertInputs:
    x, ids, weights, adapter_ids = received.split(*dispatch.fields)
    if dispatch.with_adapter_id:
        x = replace(x, adapters=adapter_ids.as_integers().data[:, 0])
    return ExpertInputs(x, ids.as_integers(), weights)
