"""Plans that are broken on purpose. The checker catches each, and names the stage, the rank and the flaw."""

from dataclasses import replace

import pytest

from seamline.errors import ProofError
from seamline.planning.checker import IDLE, check
from seamline.planning.declarations import Collective, Wire
from seamline.planning.expert_shards import ExpertShard
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group, Placement
from seamline.planning.plan import (
    RESIDUAL,
    Add,
    Communicate,
    Compute,
    Fetch,
    Finalize,
    Fusion,
    Handover,
    Keep,
    Read,
    Reorder,
    Select,
    Update,
)
from seamline.planning.planner import make_plan
from tests.planning.edits import alter, before, both, double, drop, edited, redeclare, rework, rewrite, swap
from tests.planning.handmade import EXPERT_COLUMNS, EXPERTS, HIDDEN, declare, plan_of

ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER = Collective.ALL_REDUCE, Collective.REDUCE_SCATTER, Collective.ALL_GATHER
WHOLE, CP_PREFILL = BatchKind.WHOLE, BatchKind.CP_PREFILL

TP = {"tp_size": 4}
DP = {"tp_size": 4, "attn_dp_size": 2}
REPLICAS = {"tp_size": 4, "attn_cp_size": 2}
CP = {"tp_size": 4, "attn_cp_size": 2, "enable_prefill_cp": True}
DP_CP = {"tp_size": 8, "attn_dp_size": 2, "attn_cp_size": 2, "enable_prefill_cp": True}
PP = {"tp_size": 2, "pp_size": 3}
DWDP = {"tp_size": 2, "dwdp_size": 2}
FP8 = DP | {"gather_dtype": "fp8"}


def gather(value, group, result):
    return Communicate(ALL_GATHER, value, group, HIDDEN, result, "")


def fuse(first, stop):
    def edit(stage):
        instructions = tuple(stage.plain_instructions())
        return replace(
            stage, instructions=(*instructions[:first], Fusion(instructions[first:stop]), *instructions[stop:])
        )

    return edit


# name: the layout, the stage that is edited, the edit, and how the message begins and ends
FAULTS = {
    "a sum is dropped": (
        TP, "0.moe", drop(ALL_REDUCE),
        "0.moe, rank 0", "in attention of 0.attention, the rows of home 0 are missing addends 1-3 of 4",
    ),
    "a sum is doubled": (
        TP, "0.moe", double(ALL_REDUCE),
        "0.moe, rank 0", "in attention of 0.attention, the rows of home 0 get addends 0-3 counted twice",
    ),
    "a sum runs over too few ranks": (
        TP, "0.moe", alter(ALL_REDUCE, group=Group(2)),
        "0.moe, rank 0", "are missing addends 2-3 of 4",
    ),
    "a sum runs over strided ranks": (
        TP, "0.moe", alter(ALL_REDUCE, group=Group(2, 2)),
        "0.moe, rank 0", "are missing addends 1, 3 of 4",
    ),
    "a sum runs over two DP groups": (
        DP, "0.moe", alter(ALL_REDUCE, group=Group(4)),
        "0.moe, rank 2", "it needs exactly the rows of homes 0-1 but holds homes 2-3",
    ),
    "a sum counts both replicas": (
        REPLICAS, "1.fork", alter(ALL_REDUCE, group=Group(4)),
        "1.fork, rank 0", "in attention of 1.hybrid, the rows of home 0 get addends 0-1 counted twice",
    ),
    "a bias reaches only one replica": (
        REPLICAS, "0.moe", both(both(drop(Keep), drop(ALL_GATHER)), alter(REDUCE_SCATTER, collective=ALL_REDUCE)),
        "0.moe, rank 0", "in bias of 0.attention, the rows of home 2 are missing addend 0 of 1",
    ),
    "a whole term enters a partial sum on every rank": (
        TP, "0.moe", before(Add, gather("bias", Group(4), "bias")),
        "0.moe, rank 0", "in bias of 0.attention, the rows of home 0 get addend 0 counted twice",
    ),
    "a bias is never added": (TP, "0.moe", drop(Add), "0.moe, rank 0", "bias of 0.attention is missing"),
    "an owed value is consumed twice": (TP, "0.moe", double(Add), "0.moe, rank 0", "or has been consumed"),
    "an input is added to a sum": (
        TP, "0.moe", rewrite(5, lambda instruction: [instruction, Add("input", "shared")]),
        "0.moe, rank 0", "an input is added as if it were an output",
    ),
    "an owed value is overwritten": (
        TP, "0.moe", alter(5, result="experts"),
        "0.moe, rank 0", "it overwrites experts of 0.moe, which is still owed",
    ),
    "a late branch joins early": (
        TP, "2.join", before(ALL_REDUCE, Finalize("experts"), Add("experts", "mlp")),
        "2.join, rank 0", "experts of 1.fork is not due here",
    ),
    "a late branch never joins": (
        TP, "head", both(drop(Finalize), both(alter(0, value="mlp", result="mlp"), alter(Update, value="mlp"))),
        "head, rank 0", "experts of 1.fork is missing",
    ),
    "experts travel unfinalized": (TP, "1.hybrid", drop(Finalize), "1.hybrid, rank 0", "experts is not finalized"),
    "experts are finalized twice": (TP, "1.hybrid", double(Finalize), "1.hybrid, rank 0", "is already finalized"),
    "the update is skipped": (TP, "0.moe", drop(Update), "0.moe, rank 0", "the update of 0.attention is missing"),
    "the read comes before the update": (
        TP, "0.moe", swap(Update), "0.moe, rank 0", "the residual is stale: the update of 0.attention is missing",
    ),
    "the last stage's input is used again": (
        TP, "0.moe", drop(Read),
        "0.moe, rank 0", "input is missing: it was never made in this stage, or has been consumed",
    ),
    "a branch is never computed": (TP, "0.moe", drop(Compute), "0.moe, rank 0", "experts is never computed"),
    "a branch is computed twice": (TP, "0.moe", double(Compute), "0.moe, rank 0", "experts is computed twice"),
    "a gather is dropped": (
        DP, "0.moe", drop(ALL_GATHER), "0.moe, rank 0", "it needs exactly the rows of homes 0-3 but holds home 0",
    ),
    "a gather repeats rows": (
        DP, "0.moe", both(drop(Keep), alter(ALL_GATHER, value="input")),
        "0.moe, rank 0", "but holds homes 0-1, 0-3, 2-3",
    ),
    "a gather in two instructions shuffles rows": (
        DP, "0.moe",
        rewrite(ALL_GATHER, lambda whole: [replace(whole, group=Group(2, 2)), replace(whole, group=Group(2))]),
        "0.moe, rank 0", "it needs exactly the rows of homes 0-3 but holds homes 0, 2, 1, 3",
    ),
    "rows are kept that a rank lacks": (
        DP, "0.moe", alter(Keep, span=4), "0.moe, rank 0", "it needs the rows of homes 0-3 but holds homes 0-1",
    ),
    "a group does not tile the ranks": (
        TP, "0.moe", alter(ALL_REDUCE, group=Group(3)),
        "0.moe, rank 0", "groups of 3 ranks, 1 apart, do not tile 4 ranks",
    ),
    "a branch skips its prologue": (
        FP8, "0.moe", alter(Compute, value="input"),
        "0.moe, rank 0", "experts takes the input as rounded but is given the plain input",
    ),
    "a value travels on the wrong wire": (
        FP8, "0.moe", alter(ALL_GATHER, wire=HIDDEN),
        "0.moe, rank 0", "rounded.4 is 68 uint8 but travels as 64 float32",
    ),
    "a cut loses an open branch": (
        PP, "2.join", alter(Handover, values=((RESIDUAL, HIDDEN),)),
        "2.join, rank 2", "the cut loses experts, which is 64 float32",
    ),
    "a cut narrows the residual": (
        PP, "1.hybrid", alter(Handover, values=((RESIDUAL, Wire(32)),)),
        "1.hybrid, rank 0", "the cut loses residual, which is 64 float32",
    ),
    "a cut carries what is not live": (
        PP, "1.hybrid", alter(Handover, values=((RESIDUAL, HIDDEN), ("bias", HIDDEN))),
        "1.hybrid, rank 0", "or one that is not live",
    ),
    "a cut falls after the read": (PP, "1.hybrid", swap(Handover), "1.hybrid, rank 2", "or has been consumed"),
    "a cut is missing": (PP, "2.join", drop(Handover), "head, rank 2", "pipeline part 2 is never reached"),
    "weights are not fetched": (
        DWDP, "embed", drop(Fetch), "0.moe, rank 0", "the weights of experts of 0.moe were not fetched",
    ),
    "a fetch overwrites weights before their use": (
        DWDP, "0.moe", swap(Compute),
        "0.moe, rank 0", "it overwrites the weights of experts of 0.moe, which are still needed",
    ),
    "another layer's weights are fetched": (
        DWDP, "embed", alter(Fetch, ahead=4, branch=1),
        "0.moe, rank 0", "the weights of experts of 0.moe were not fetched",
    ),
    "the head reads every row": (TP, "head", drop(Select),
        "head, rank 0", "the rows that need logits are not selected"),
    "rows are selected too soon": (
        TP, "0.moe", before(Read, Select()), "0.moe, rank 0", "it drops rows of the residual that are still needed",
    ),
    "a fusion swallows an add": (TP, "0.moe", fuse(0, 4), "0.moe, rank 0", "replaces Add, Communicate, Update, Read"),
    "a fusion swallows a gather": (DP, "2.join", fuse(1, 4), "2.join, rank 0", "replaces Communicate, Update, Read"),
    "a fusion takes over a read of the stage's own": (
        TP, "0.moe", lambda stage: replace(stage, declaration=replace(stage.declaration, plain_read=False)),
        "0.moe, rank 0", "a kernel replaces only a plain add and a plain norm",
    ),
    "a branch takes more rows than was planned": (
        DP, "0.attention", redeclare(0, takes=4), "0.attention, rank 0", "the rows of homes 0-3 but holds homes 0-1",
    ),
    "a branch leaves a partial sum where a whole one was planned": (
        REPLICAS, "0.attention", redeclare(0, leaves=Placement(4, 4)), "0.moe, rank 0", "are missing addends 2-3 of 4",
    ),
    "a branch leaves rows that it never saw": (
        DP, "0.attention", redeclare(0, leaves=Placement(4, 2)), "0.attention, rank 0", "a span of 4 but sees only 2",
    ),
    "terms of different widths are added": (
        TP, "0.attention", redeclare(1, wire=Wire(32)),
        "0.moe, rank 0", "bias of 0.attention is 32 float32 but is added to 64 float32",
    ),
    "logits are not left at home": (
        TP, "head", redeclare(0, leaves=Placement(4), shared_work=()),
        "head, rank 0", "the rows of home 0 but holds homes 0-3",
    ),
}  # fmt: skip


def failure(plan, kinds=None):
    with pytest.raises(ProofError) as caught:
        check(plan, kinds)
    return str(caught.value)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_named(name):
    flags, stage, edit, where, what = FAULTS[name]
    check(plan_of(**flags))
    message = failure(edited(plan_of(**flags), stage, edit))
    assert message.startswith(f"{where} (whole)")
    assert message.endswith(f"{what}.")


def test_a_mixer_that_sees_home_order_is_caught():
    plan = edited(plan_of(**CP), "1.hybrid", redeclare(0, ordered=True), CP_PREFILL)
    assert failure(plan) == (
        "1.hybrid, rank 0 (cp-prefill), at Compute: the rows of input are out of order: token order is needed."
    )


def test_rows_that_are_permuted_the_wrong_way_are_caught():
    plan = edited(plan_of(**CP), "1.hybrid", alter(Reorder, to_tokens=False), CP_PREFILL)
    assert failure(plan).endswith("the rows of input.4.ordered are out of order: token order is needed.")


def test_rows_that_stay_in_token_order_are_caught():
    plan = edited(
        plan_of(**CP), "1.hybrid", lambda stage: replace(stage, instructions=stage.instructions[:-1]), CP_PREFILL
    )
    assert failure(plan) == (
        "1.fork, rank 0 (cp-prefill), at Add: the rows of mixer are out of order: home order is needed."
    )


def test_a_permutation_of_less_than_a_dp_group_is_caught():
    plan = edited(plan_of(**CP), "1.hybrid", alter(Reorder, value="input"), CP_PREFILL)
    assert failure(plan).endswith("at Reorder: it needs exactly the rows of homes 0-3 but holds homes 0-1.")


def test_a_branch_that_would_join_after_the_exit_is_caught():
    def stages(batch):
        *early, join, head = declare(Layout(), Numerics(), batch)
        return [*early, replace(join, branches=(replace(join.branches[0], joins_after=2),)), head]

    assert failure(make_plan(stages, Layout(), Numerics())).endswith(
        "at the end: mlp of 2.join is still owed at the exit."
    )


def test_weights_that_are_fetched_before_a_cut_are_caught():
    fetch = next(
        instruction for instruction in plan_of(**DWDP).stages[WHOLE][0].instructions if isinstance(instruction, Fetch)
    )
    plan = edited(plan_of(**DWDP, pp_size=3), "1.hybrid", before(Handover, replace(fetch, ahead=1, branch=1)))
    assert failure(plan) == "1.hybrid, rank 0 (whole), at Handover: the cut loses the weights of experts of 1.fork."


def test_an_idle_rank_that_skips_a_sum_is_caught():
    plan = edited(plan_of(**DP_CP), "2.join", drop(REDUCE_SCATTER), WHOLE)
    check(plan, [IDLE, IDLE])
    assert failure(plan, [CP_PREFILL, IDLE]).startswith("2.join, rank 4 (idle), at Update: in mlp of 1.fork")


def test_an_idle_rank_that_skips_a_dispatch_is_caught():
    plan = plan_of(**DP_CP, ep_size=8, moe_a2a_backend="alltoall")
    all_experts = (ExpertShard(range(EXPERTS), range(EXPERT_COLUMNS)),)
    plan = edited(plan, "0.moe", rework(0, lambda work: replace(work, shards=all_experts, dispatch=None)), WHOLE)
    check(plan, [WHOLE, IDLE])
    assert failure(plan, [CP_PREFILL, IDLE]) == (
        "0.moe, rank 0 (cp-prefill): it starts the all-to-all of dispatch (68 float32) over 8 ranks, "
        "but rank 4 (idle) never starts it."
    )


def test_kinds_that_order_their_exchanges_differently_are_caught():
    def swap_names(work):
        send, combine = work.exchanges
        swapped = replace(
            work.dispatch, send=replace(send, name=combine.name), combine=replace(combine, name=send.name)
        )
        return replace(work, dispatch=swapped)

    plan = plan_of(**DP_CP, ep_size=8, moe_a2a_backend="alltoall")
    plan = edited(plan, "0.moe", rework(0, swap_names), CP_PREFILL)
    assert failure(plan) == (
        "0.moe, rank 0 (whole): it starts the all-to-all of dispatch (68 float32) over 8 ranks, "
        "but rank 4 (cp-prefill) starts the all-to-all of combine (68 float32) over 8 ranks instead."
    )


def test_kinds_that_are_each_right_alone_but_fill_a_sum_differently_are_caught():
    plan = edited(plan_of(**DP_CP, shared_experts_tp_size=1), "1.hybrid", swap(Add), CP_PREFILL)
    check(plan, [WHOLE, WHOLE])
    check(plan, [CP_PREFILL, CP_PREFILL])
    for kinds in (None, [WHOLE, CP_PREFILL]):
        assert failure(plan, kinds).endswith("but rank 4 (cp-prefill) sends other rows or addends into it.")


def test_kinds_that_cut_the_pipeline_in_different_places_are_caught():
    plan = edited(plan_of(**CP, pp_size=3), "1.hybrid", drop(Handover), CP_PREFILL)
    plan = edited(plan, "0.moe", before(Read, Handover(((RESIDUAL, HIDDEN),))), CP_PREFILL)
    assert failure(plan) == "0.moe, rank 0 (whole): it is cut from the pipeline elsewhere than rank 0 (cp-prefill)."
