"""Exchanges inside branches that are declared wrongly on purpose. The checker follows what each carries."""

from dataclasses import replace

import pytest

from seamline.errors import ProofError
from seamline.planning.checker import check
from seamline.planning.declarations import Collective, Wire
from seamline.planning.expert_shards import ExpertShard
from seamline.planning.layout import BatchKind
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Group, Placement
from seamline.planning.shared_work import CacheWrite, Partition
from tests.planning.edits import edited, redeclare, rework
from tests.planning.handmade import plan_of

# Each is the layout, the stage, and the number of the branch.
CP = {"attn_cp_size": 2, "enable_prefill_cp": True}
KEYS = (CP | {"tp_size": 8, "attn_dp_size": 2}, "0.attention", 0)
SQUARES = ({"tp_size": 8, "attn_dp_size": 2}, "1.hybrid", 1)
GATHERED = ({"tp_size": 4, "ep_size": 2}, "0.moe", 0)
DISPATCHED = ({"tp_size": 4, "ep_size": 2, "moe_a2a_backend": "alltoall"}, "0.moe", 0)
FETCHED = ({"tp_size": 4, "dwdp_size": 2}, "0.moe", 0)
LOGITS = ({"tp_size": 4}, "head", 0)


def with_fields(**changes):
    return lambda work: replace(work, **changes)


def within(field, change):
    return lambda work: replace(work, **{field: change(getattr(work, field))})


def on_the_wire(field, **changes):
    return within(field, with_fields(**changes))


def in_the_dispatch(field, **changes):
    return within("dispatch", on_the_wire(field, **changes))


def both_ways(**changes):
    return lambda work: in_the_dispatch("send", **changes)(in_the_dispatch("combine", **changes)(work))


def counting(*ranges):
    return with_fields(counted=(Partition(8, ranges),))


# name: where, the change to the shared work, and how the message ends
FAULTS = {
    "new keys are not gathered": (
        KEYS, with_fields(all_gather=None),
        "to fill its cache it needs exactly the rows of homes 0-3 but holds homes 0-1",
    ),
    "keys are gathered over attention TP": (
        KEYS, on_the_wire("all_gather", group=Group(2)), "it would cache the keys of rank 0, which has other heads",
    ),
    "keys are gathered from another DP group": (
        KEYS, on_the_wire("all_gather", group=Group(4, 2)), "reaches beyond the DP group, whose cache it fills",
    ),
    "CP ranks send keys of different widths": (
        KEYS, on_the_wire("all_gather", widths=(16, 16, 8, 8)), "the keys of rank 0, which has other heads",
    ),
    "keys are summed": (
        KEYS, on_the_wire("all_gather", collective=Collective.ALL_REDUCE),
        "keys must travel by all-gather, not by all-reduce",
    ),
    "squares stay on their rank": (SQUARES, with_fields(all_reduce=None), "a row is missing heads 2-7"),
    "squares are summed over too few ranks": (
        SQUARES, on_the_wire("all_reduce", group=Group(2)), "a row is missing heads 4-7",
    ),
    "squares are summed over two DP groups": (
        SQUARES, on_the_wire("all_reduce", group=Group(8)), "the squares of different rows are added",
    ),
    "a copied head counts twice": (
        SQUARES, counting(range(3), range(2, 4), range(4, 6), range(6, 8)), "a row gets head 2 twice",
    ),
    "nobody counts a head": (
        SQUARES, counting(range(2), range(3, 4), range(4, 6), range(6, 8)), "a row is missing head 2",
    ),
    "the squares' wire lacks a head": (
        SQUARES, on_the_wire("all_reduce", wire=Wire(7)), "a row of squares is 8 float32 but travels as 7 float32",
    ),
    "no rank holds some experts": (
        GATHERED, with_fields(shards=(ExpertShard(range(3), range(64)),)), "a row is missing experts 3-7",
    ),
    "two addends hold the same experts": (
        GATHERED, within("shards", lambda shards: (*shards[:3], shards[0])),
        "a row gets columns 0-31 of experts 0-3 twice",
    ),
    "an expert's columns have a gap": (
        GATHERED, within("shards", lambda shards: (ExpertShard(range(4), range(16)), *shards[1:])),
        "a row is missing columns 16-31 of experts 0-3",
    ),
    "rows are not dispatched": (DISPATCHED, with_fields(dispatch=None), "a row is missing experts 4-7"),
    "rows are dispatched over MoE TP": (DISPATCHED, both_ways(group=Group(2)), "a row is missing experts 4-7"),
    "rows are dispatched to every rank": (
        DISPATCHED, both_ways(group=Group(4)), "a row gets columns 0-31 of experts 0-3 twice",
    ),
    "outputs return over other ranks": (
        DISPATCHED, in_the_dispatch("combine", group=Group(2)), "do not return the way that the rows went",
    ),
    "a dispatch leaves the router's weights behind": (
        DISPATCHED, in_the_dispatch("send", wire=Wire(66)), "a row of dispatch is 68 float32 but travels as 66 float32",
    ),
    "outputs return in another type than is summed": (
        DISPATCHED, in_the_dispatch("combine", wire=Wire(64, "bfloat16")),
        "a row of combine is 64 float32 but travels as 64 bfloat16",
    ),
    "fetched experts arrive out of order": (
        FETCHED, within("shards", lambda shards: shards[::-1]),
        "the fetch brings experts 4-7, 0-3, not all of them in order",
    ),
    "the fetch's members hold the same experts": (
        FETCHED, within("shards", lambda shards: (shards[0], shards[0], shards[1], shards[1])),
        "a row is missing experts 4-7",
    ),
    "logits stay where they were computed": (LOGITS, with_fields(all_to_all=None), "a row is missing columns 25-99"),
    "logits go to only some homes": (
        LOGITS, on_the_wire("all_to_all", group=Group(2)), "must join exactly the 4 homes of a rank's rows",
    ),
    "two ranks compute the same logits": (
        LOGITS, with_fields(columns=Partition(100, (range(25), range(25), range(50, 75), range(75, 100)))),
        "a row gets columns 0-24 twice",
    ),
    "logits travel narrower than they are": (
        LOGITS, on_the_wire("all_to_all", widths=(25, 25, 25, 24)),
        "a row of logits is 25 float32 but travels as 24 float32",
    ),
}  # fmt: skip


def failure(plan):
    with pytest.raises(ProofError) as caught:
        check(plan)
    return str(caught.value)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_inside_a_branch_fails_the_proof(name):
    (flags, stage, branch), change, ending = FAULTS[name]
    plan = plan_of(**flags)
    check(plan)
    message = failure(edited(plan, stage, rework(branch, change), plan.layout.batches[-1]))
    assert message.startswith(f"{stage}, rank ")
    assert ", at Compute: inside " in message
    assert message.endswith(f"{ending}.")


def test_weights_that_are_neither_held_nor_fetched_fail_the_proof():
    plan = plan_of(tp_size=2, dwdp_size=2)
    plan = edited(plan, "embed", lambda stage: replace(stage, instructions=stage.instructions[1:]))
    assert failure(edited(plan, "0.moe", rework(0, with_fields(fetch=None)))).endswith("a row is missing experts 4-7.")


def test_a_dispatch_that_leaves_the_adapters_id_behind_fails_the_proof():
    plan = replace(plan_of(**DISPATCHED[0]), numerics=Numerics(with_adapters=True))
    assert failure(plan).endswith("must carry its adapter's id exactly if the engine has adapters.")


def test_a_combine_that_is_declared_unfinalized_fails_the_proof():
    plan = edited(plan_of(**DISPATCHED[0]), "0.moe", redeclare(0, unfinalized=True))
    assert failure(plan).endswith("return as sums, but are declared unfinalized.")


def test_logits_that_go_home_but_are_declared_elsewhere_fail_the_proof():
    plan = edited(plan_of(tp_size=4), "head", redeclare(0, leaves=Placement(2)))
    assert failure(plan).endswith("leaves whole rows at home, which is not what it declares.")


def test_shared_work_that_a_block_could_not_tell_apart_fails_the_proof():
    plan = edited(plan_of(), "0.attention", redeclare(0, shared_work=(CacheWrite(), CacheWrite())))
    assert failure(plan).endswith("attention declares one kind of shared work twice.")


def test_kinds_of_batch_that_place_the_experts_differently_fail_the_proof():
    reversed_shards = rework(0, within("shards", lambda shards: shards[::-1]))
    plan = edited(plan_of(tp_size=2, ep_size=2, **CP), "0.moe", reversed_shards, BatchKind.CP_PREFILL)
    assert failure(plan) == "0.moe, rank 0 (whole): it places the experts differently from rank 0 (cp-prefill)."
