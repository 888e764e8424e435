from itertools import product

import pytest

from seamline.planning.checker import check
from seamline.planning.declarations import Branch, Collective, Declaration
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement
from seamline.planning.plan import Communicate, Fetch, Finalize, Fusion, Read, Update
from seamline.planning.planner import make_plan
from seamline.planning.shards import divisors
from tests.planning.handmade import HIDDEN, plan_of


def placements(ranks):
    return [Placement(span, addends) for span in divisors(ranks) for addends in divisors(span)]


def boundary(layout, leaves, takes):
    """The proved plan of one boundary, between outputs on `leaves` and a branch that takes a span of `takes`."""
    outputs = tuple(Branch(f"output{number}", None, placement, HIDDEN) for number, placement in enumerate(leaves))
    stages = [
        Declaration("producer", 0, None, outputs),
        Declaration("consumer", 1, HIDDEN, (Branch("consumer", takes, Placement(1), HIDDEN),)),
    ]
    plan = make_plan(lambda batch: stages, layout, Numerics())
    check(plan)
    return plan.stages[BatchKind.WHOLE][1]


def stage_of(plan, name):
    return next(stage for stage in plan.stages[BatchKind.WHOLE] if stage.declaration.name == name)


def collectives(instructions):
    return [instruction.collective for instruction in instructions if isinstance(instruction, Communicate)]


@pytest.mark.parametrize("ranks", range(1, 25))
def test_any_placement_reaches_any_complete_one_in_at_most_two_collectives(ranks):
    for leaves, span in product(placements(ranks), divisors(ranks)):
        stage = boundary(Layout(tp_size=ranks, attn_dp_size=ranks // span), [leaves], span)
        assert len(collectives(stage.plain_instructions())) <= 2


@pytest.mark.parametrize("ranks", [8, 12, 18])
def test_any_two_outputs_settle_in_one_sum_unless_their_ranks_straddle(ranks):
    for one, other, span in product(placements(ranks), placements(ranks), divisors(ranks)):
        stage = boundary(Layout(tp_size=ranks, attn_dp_size=ranks // span), [one, other], ranks // span)
        sums = [kind for kind in collectives(stage.plain_instructions()) if kind is not Collective.ALL_GATHER]
        fewer, more = sorted((one.addends, other.addends))
        assert len(sums) == (2 if more % fewer else int(more > 1))


def test_routed_and_shared_experts_cost_one_fused_all_reduce():
    fusion = stage_of(plan_of(tp_size=4), "1.hybrid").instructions[0]
    assert [type(instruction) for instruction in fusion.instructions] == [Finalize, Communicate, Update, Read]
    assert (fusion.instructions[0].plus, fusion.instructions[1].collective) == ("shared", Collective.ALL_REDUCE)


def test_an_ffn_exit_under_attention_dp_is_a_reduce_scatter():
    instructions = stage_of(plan_of(tp_size=4, attn_dp_size=4), "1.hybrid").plain_instructions()
    assert collectives(instructions) == [Collective.REDUCE_SCATTER]


def test_disabling_fusion_leaves_the_same_plain_instructions():
    fused, plain = (plan_of(tp_size=4, disable_fusion=off).stages[BatchKind.WHOLE] for off in (False, True))
    assert any(isinstance(instruction, Fusion) for stage in fused for instruction in stage.instructions)
    assert [stage.instructions for stage in plain] == [tuple(stage.plain_instructions()) for stage in fused]


def test_weights_are_fetched_as_soon_as_the_last_ones_were_used():
    instructions = plan_of(tp_size=2, dwdp_size=2).instructions_by_part(BatchKind.WHOLE)
    fetches = [
        (stage.declaration.name, instruction.ahead)
        for _, stage, instruction in instructions
        if isinstance(instruction, Fetch)
    ]
    assert fetches == [("embed", 2), ("0.moe", 2)]
