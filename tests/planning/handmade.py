"""A small model, declared by hand, that uses everything a declaration can say. It does not change with the blocks."""

from seamline.planning.declarations import Branch, Collective, Declaration, Exchange, Prologue, Wire
from seamline.planning.layout import Batch
from seamline.planning.placement import Group, Placement
from seamline.planning.planner import make_plan
from seamline.planning.sweep import Setup

HIDDEN = Wire(64)


def plan_of(**flags):
    return plan_for(*Setup.from_flags(**flags))


def plan_for(layout, numerics):
    return make_plan(lambda batch: declare(layout, numerics, batch), layout, numerics)


def declare(layout, numerics, batch):
    """Two layers: attention with a bias, then a MoE; attention beside a mixer, then two MLPs that a late MoE skips."""
    ranks, heads = layout.dp_group_ranks, layout.attention_tp
    embedding = Branch("embedding", None, Placement(ranks, ranks), HIDDEN)
    bias = Branch("bias", None, Placement(1), HIDDEN)
    mixer = Branch("mixer", ranks, Placement(ranks, heads), HIDDEN, ordered=True)
    logits = Exchange("logits", Collective.ALL_TO_ALL, Group(ranks), Wire(100))
    head = Branch("head", ranks, Placement(1), Wire(100), exchanges=(logits,))
    mlp = _dense("mlp", layout.moe_dense_tp_size or layout.tp_size)
    experts = _experts(layout, numerics)
    shared = _dense("shared", layout.shared_experts_tp_size or experts.leaves.span)
    return [
        Declaration("embed", 0, None, (embedding,)),
        Declaration("0.attention", 0, HIDDEN, (_attention(layout, batch), bias)),
        Declaration("0.moe", 0, HIDDEN, (experts, shared)),
        Declaration("1.hybrid", 1, HIDDEN, (_attention(layout, batch), mixer)),
        Declaration("1.fork", 1, HIDDEN, (mlp, _experts(layout, numerics, joins_after=1))),
        Declaration("2.join", 2, HIDDEN, (mlp,), plain_update=False),
        Declaration("head", 3, HIDDEN, (head,), selects=True),
    ]


def _attention(layout, batch):
    span, heads = layout.attention_span(batch), layout.attention_tp
    keys = Exchange("keys", Collective.ALL_GATHER, Group(layout.attn_cp_size, heads), Wire(16))
    return Branch(
        "attention",
        span,
        Placement(span, heads),
        HIDDEN,
        prologue=Prologue("latent", Wire(24)) if layout.enable_attn_tp_input_scattered else None,
        exchanges=(keys,) if batch is Batch.CP_PREFILL else (),
    )


def _dense(name, ranks):
    return Branch(name, ranks, Placement(ranks, ranks), HIDDEN)


def _experts(layout, numerics, joins_after=0):
    span, exchanges, fetch = layout.tp_size // layout.moe_dp_size, (), None
    if layout.dwdp_size > 1:
        span, fetch = 1, Exchange("weights", Collective.ALL_GATHER, Group(layout.dwdp_size), Wire(4096, "uint8"))
    elif layout.moe_a2a_backend == "alltoall":
        span, group = layout.moe_tp, Group(layout.ep_size, layout.moe_tp)
        exchanges = tuple(Exchange(name, Collective.ALL_TO_ALL, group, HIDDEN) for name in ("dispatch", "combine"))
    return Branch(
        "experts",
        span,
        Placement(span, span),
        HIDDEN,
        unfinalized=not exchanges,
        prologue=None if numerics.gather_dtype == "auto" else Prologue("rounded", Wire(68, "uint8")),
        exchanges=exchanges,
        fetch=fetch,
        joins_after=joins_after,
    )
