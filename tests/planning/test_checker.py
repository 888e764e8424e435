"""Properties of the checker: it accepts what is right, misses no mutation, and its short cuts are sound."""

import contextlib
import random
from collections import Counter
from itertools import product

import pytest

from seamline.errors import ProofError
from seamline.planning.checker import IDLE, check
from seamline.planning.declarations import Collective
from seamline.planning.layout import BatchKind
from seamline.planning.plan import Communicate, Keep, Read, Reorder, RunPrologue
from seamline.planning.sweep import all_layouts
from tests.planning.edits import double, drop, edited, swap
from tests.planning.handmade import plan_for, plan_of

PREFILL = {"attn_cp_size": 2, "enable_prefill_cp": True}
MIXED = [  # in the first three, the ranks of an FFN straddle DP groups
    PREFILL | {"tp_size": 6, "attn_dp_size": 3, "moe_dp_size": 2, "moe_dense_tp_size": 3, "shared_experts_tp_size": 1},
    PREFILL | {"tp_size": 12, "attn_dp_size": 3, "moe_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall"},
    PREFILL | {"tp_size": 6, "attn_dp_size": 3, "dwdp_size": 3, "moe_dense_tp_size": 3, "gather_dtype": "fp4"},
    PREFILL | {"tp_size": 8, "attn_dp_size": 2, "moe_dp_size": 2, "pp_size": 2, "enable_layernorm_sp": True},
]


def every_mix(plan):
    return product([IDLE, *plan.layout.batches], repeat=plan.layout.attn_dp_size)


def every_instruction(plan):
    for batch, stages in plan.stages.items():
        for stage in stages:
            for at, instruction in enumerate(stage.plain_instructions()):
                yield batch, stage.declaration.name, at, instruction


def repeats_harmlessly(instruction):
    copies = isinstance(instruction, (Communicate, Reorder, RunPrologue)) and instruction.value != instruction.result
    return copies or isinstance(instruction, (Read, Keep))


@pytest.mark.parametrize("setup", random.Random(0).sample(list(all_layouts(12)), 25))
def test_deleting_any_instruction_or_doubling_any_that_matters_is_caught(setup):
    plan = plan_for(*setup)
    for batch, stage, at, instruction in every_instruction(plan):
        for edit in [drop(at)] if repeats_harmlessly(instruction) else [drop(at), double(at)]:
            with pytest.raises(ProofError, match=r"^\S+, rank \d+ "):
                check(edited(plan, stage, edit, batch))


@pytest.mark.parametrize("flags", MIXED)
def test_each_mix_in_each_order_holds_when_simulated_on_its_own(flags):
    plan = plan_of(**flags)
    assert [check(plan, kinds) for kinds in every_mix(plan)] == [None] * 3 ** flags["attn_dp_size"]


@pytest.mark.parametrize("flags", MIXED)
def test_the_proof_of_all_mixes_at_once_agrees_with_simulating_each(flags):
    def holds(plan, kinds):
        with contextlib.suppress(ProofError):
            check(plan, kinds)
            return True
        return False

    plan, verdicts = plan_of(**flags), Counter()
    for batch, stage, at, _ in every_instruction(plan):
        for edit in (swap(at), double(at)):
            mutant = edited(plan, stage, edit, batch)
            verdicts[holds(mutant, None), all(holds(mutant, kinds) for kinds in every_mix(mutant))] += 1
    assert verdicts.keys() == {(True, True), (False, False)}


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("flags", MIXED)
def test_no_rank_waits_for_ever_in_any_mix_with_or_without_overlap(flags, lanes):
    """The checker argues this from the order of exchanges. Here the ranks play it out, starts and waits apart."""
    plan = plan_of(**flags)
    layout = plan.layout

    def run(rank, batch):
        in_flight = {}
        for _, stage, instruction in plan.instructions_by_part(batch):
            for exchange, lane in product(stage.exchanges(instruction), range(lanes)):
                if exchange.collective is not Collective.SEND:
                    yield from wait(in_flight.get(lane))
                    in_flight[lane] = (stage.declaration.name, lane, exchange, exchange.group.of(rank))
                    started.add((rank, in_flight[lane]))
        for call in in_flight.values():
            yield from wait(call)

    def wait(call):
        while call and not all((member, call) in started for member in call[-1]):
            yield True

    for kinds in product(layout.batches, repeat=layout.attn_dp_size):
        started = set()
        ranks = [run(rank, kinds[rank // layout.dp_group_ranks]) for rank in range(layout.tp_size)]
        while ranks:
            before = (len(started), len(ranks))
            ranks = [rank for rank in ranks if next(rank, False)]
            assert (len(started), len(ranks)) != before, f"deadlock under {kinds}"


@pytest.mark.parametrize("kinds", [[BatchKind.WHOLE], [BatchKind.WHOLE, BatchKind.CP_PREFILL]])
def test_a_mix_that_the_layout_cannot_hold_is_refused(kinds):
    with pytest.raises(ValueError, match="not a mix of batches that 2 DP groups can hold"):
        check(plan_of(tp_size=2, attn_dp_size=2), kinds)
