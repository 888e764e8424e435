"""Each layout flag, as typed, moves weights and rows as it says. The model has 4 heads, 12 experts and 3 layers."""

import functools
import itertools

import pytest

import seamline
from tests.support.oracle import GREEDY, random_texts
from tests.system.interface.inside import PROMPT, inside_of, json_of, watching

HIDDEN, HEAD, EXPERT, DENSE = 64, 24, 48, 112  # widths
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
EXPERTS = "model.layers.1.mlp.experts."
ALL, LEFT, EVEN = (0, 1, 2, 3), (0, 1), (0, 2)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("deepseek_v3")


@pytest.fixture(scope="module")
def on(model):
    return functools.cache(lambda flags: inside_of(model, flags))


def heads(inside):
    return [list(range(start // HEAD, stop // HEAD)) for start, stop in inside.share(OUTPUT, 1)]


def copies(shares, whole):
    """How many times the ranks hold a width between them."""
    return sum(stop - start for start, stop in shares) / whole


@pytest.mark.parametrize(
    ("flags", "held", "summed_over"),
    [
        ("--tp-size 2", [[0, 1], [2, 3]], LEFT),
        ("--tp-size 4", [[0], [1], [2], [3]], ALL),
        ("--tp-size 4 --attn-dp-size 2", [[0, 1], [2, 3]] * 2, LEFT),
        ("--tp-size 4 --dp-size 2 --enable-dp-attention", [[0, 1], [2, 3]] * 2, LEFT),
        ("--tp-size 4 --attn-cp-size 2", [[0, 1], [2, 3]] * 2, LEFT),
        ("--tp-size 8 --attn-dp-size 2 --attn-cp-size 2", [[0, 1], [2, 3]] * 4, LEFT),
    ],
)
def test_attention_tp_is_the_ranks_over_dp_times_cp(flags, held, summed_over, on):
    assert heads(on(flags)) == held
    assert on(flags).exchanges("layers.0.mlp")[0] == ("all-reduce", summed_over)


@pytest.mark.parametrize(
    ("flags", "replicas", "groups"),
    [
        ({"attn_dp_size": 2}, 1, 2),
        ({"dp_size": 2, "enable_dp_attention": True}, 1, 2),
        ({"dp_size": 2}, 2, 1),
    ],
    ids=str,
)
def test_two_requests_go_to_two_dp_groups_or_to_two_whole_replicas(flags, replicas, groups, model):
    with watching() as inside, seamline.Engine(model, tp_size=2, transport="local", threads=1, **flags) as engine:
        engine.generate(input_ids=random_texts(2, 5), sampling_params=GREEDY | {"max_new_tokens": 1})
    assert len(inside.steps) == 2 * replicas
    assert [[list(map(len, step.groups)) for step in steps] for steps in inside.steps.values()] == [
        [[1] * groups]
    ] * len(inside.steps)


@pytest.mark.parametrize(
    ("flags", "positions"),
    [
        ("--enable-prefill-cp", [[0, 1, 6, 7], [2, 3, 4, 5]]),
        ("--enable-prefill-cp --cp-strategy zigzag", [[0, 1, 6, 7], [2, 3, 4, 5]]),
        ("--enable-prefill-cp --cp-strategy interleave", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_prefill_cp_deals_the_rows_by_its_strategy_and_gathers_their_keys(flags, positions, on):
    inside = on(f"--tp-size 2 --attn-cp-size 2 {flags}")
    assert inside.homes == [positions] * 2
    keys = [each.ranks for each in inside.at("layers.1.self_attn") if "keys" in each.label]
    assert keys == ([LEFT] if flags else [])


@pytest.mark.parametrize(
    ("flags", "firsts", "each", "moe_tp", "summed_over"),
    [
        ("--tp-size 2", [0, 0], 12, 2, LEFT),
        ("--tp-size 4 --ep-size 2", [0, 0, 6, 6], 6, 2, ALL),
        ("--tp-size 4 --ep-size 4", [0, 3, 6, 9], 3, 1, ALL),
        ("--tp-size 4 --moe-dp-size 2", [0, 0, 0, 0], 12, 2, LEFT),
        ("--tp-size 4 --moe-dp-size 2 --ep-size 2", [0, 6, 0, 6], 6, 1, LEFT),
    ],
)
def test_moe_tp_is_the_ranks_over_ep_times_moe_dp(flags, firsts, each, moe_tp, summed_over, on):
    inside = on(flags)
    held = [
        [
            (expert, column)
            for expert in experts
            for column in inside.read[rank][f"{EXPERTS}{expert}.down_proj.weight"][1]
        ]
        for rank, experts in enumerate(inside.numbered(EXPERTS))
    ]
    for rank in range(0, len(firsts), moe_tp):  # a MoE TP group holds each column of its experts once, in equal shares
        group, experts = held[rank : rank + moe_tp], range(firsts[rank], firsts[rank] + each)
        assert sorted(itertools.chain(*group)) == list(itertools.product(experts, range(EXPERT)))
        assert {len(share) for share in group} == {each * EXPERT // moe_tp}
    assert inside.exchanges("layers.2.self_attn")[0][1] == summed_over


@pytest.mark.parametrize(
    ("backend", "collectives"),
    [("none", ["all-gather"]), ("alltoall", ["all-to-all"] * 2), ("deepep", ["all-to-all"] * 2)],
)
def test_rows_are_gathered_or_dispatched_to_their_experts(backend, collectives, on):
    inside = on(f"--tp-size 4 --attn-dp-size 4 --ep-size 4 --moe-a2a-backend {backend}")
    assert inside.exchanges("layers.1.mlp") == [(collective, ALL) for collective in collectives]


def test_under_dwdp_no_row_travels_for_the_experts_and_their_weights_do(on):
    inside = on("--tp-size 4 --attn-dp-size 4 --dwdp-size 2")
    assert inside.numbered(EXPERTS) == [list(range(6)), list(range(6, 12))] * 2
    [fetch] = inside.at("layers.1.mlp") + inside.at("layers.2.self_attn") + inside.at("layers.2.mlp")
    assert (fetch.collective, fetch.ranks) == ("all-gather", LEFT)
    assert fetch.row_bytes >= 4 * 3 * HIDDEN * EXPERT


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("flag", "tensor", "width"),
    [
        ("--moe-dense-tp-size", "model.layers.0.mlp.down_proj.weight", DENSE),
        ("--shared-experts-tp-size", "model.layers.1.mlp.shared_experts.down_proj.weight", EXPERT),
    ],
    ids=["dense", "shared"],
)
def test_a_dense_ffn_or_a_shared_expert_lies_on_so_many_ranks(flag, tensor, width, ranks, on):
    shares = on(f"--tp-size 4 --attn-dp-size 4 {flag} {ranks}").share(tensor, 1)
    assert shares == shares[:ranks] * (4 // ranks)
    assert copies(shares[:ranks], width) == 1


def test_a_dense_ffn_on_one_rank_is_fully_data_parallel(on):
    inside = on("--tp-size 4 --attn-dp-size 4 --moe-dense-tp-size 1")
    assert inside.at("layers.0.mlp") == inside.at("layers.1.self_attn") == []


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("--pp-size 3", [[0], [1], [2]]),
        ("--pp-size 2", [[0, 1], [2]]),
        ("--pp-size 2 --pp-layers 1 2", [[0], [1, 2]]),
    ],
)
def test_each_pipeline_part_holds_its_own_layers_and_hands_on(flags, layers, on):
    inside = on(flags)
    assert inside.numbered("model.layers.") == layers
    handovers = {(each.collective, each.ranks) for sent in inside.sent.values() for each in sent if len(each.ranks) > 1}
    assert handovers == {("send", (part, part + 1)) for part in range(len(layers) - 1)}


def test_a_heavier_rank_holds_more_heads(on):
    assert heads(on("--tp-size 2 --rank-weights 3 1")) == [[0, 1, 2], [3]]


@pytest.mark.parametrize(
    ("flag", "exchanges"),
    [
        ("", [("all-reduce", HIDDEN)]),
        ("--enable-layernorm-sp", [("reduce-scatter", HIDDEN), ("all-gather", HIDDEN)]),
        ("--enable-attn-tp-input-scattered", [("reduce-scatter", HIDDEN), ("all-gather", 48 + 32 + 8)]),
    ],
)
def test_the_residual_stays_at_home_and_scattered_attention_gathers_its_latents(flag, exchanges, on):
    sent = on(f"--tp-size 4 {flag}".strip()).at("layers.1.self_attn")
    assert [(each.collective, each.row_bytes // 4) for each in sent] == exchanges


def test_overlap_exchanges_each_half_of_the_rows_apart(on):
    whole, halves = (on(f"--tp-size 2{flag}").at("layers.0.mlp") for flag in ("", " --enable-two-batch-overlap"))
    assert [each.rows for each in whole] == [len(PROMPT)]
    assert [each.rows for each in halves] == [len(PROMPT) // 2] * 2


@pytest.mark.parametrize(("dtype", "row_bytes"), [("auto", 4 * HIDDEN), ("fp8", HIDDEN + 2), ("fp4", HIDDEN // 2 + 2)])
def test_the_moes_gather_travels_as_narrow_as_asked_and_no_other(dtype, row_bytes, on):
    inside = on(f"--tp-size 2 --attn-dp-size 2 --gather-dtype {dtype}")
    assert [(each.collective, each.row_bytes) for each in inside.at("layers.1.mlp")] == [("all-gather", row_bytes)]
    assert [each.row_bytes for each in inside.at("layers.0.mlp")] == [4 * HIDDEN]


def test_without_fusion_the_plan_has_plain_instructions_only(model):
    def fused(flag):
        layers = json_of(f"plan {model} --tp-size 2 {flag}")["batches"]["whole"]
        return any(step["fused"] for alike in layers for stage in alike["stages"] for step in stage["steps"])

    assert fused("")
    assert not fused("--disable-fusion")


def test_the_plan_that_is_printed_is_the_one_that_runs(model, on):
    flags = "--tp-size 4 --attn-dp-size 2 --ep-size 4 --moe-a2a-backend alltoall --moe-dense-tp-size 2"
    folded = json_of(f"plan {model} {flags}")["batches"]["whole"]
    stages = [stage for layer in range(4) for alike in folded if layer in alike["layers"] for stage in alike["stages"]]
    exchanges = [step for stage in stages for step in stage["steps"] if step["collective"]]
    assert all(step["reason"] for step in exchanges)
    planned = [(step["collective"], tuple(step["groups"][0]), step["bytes_per_token"]) for step in exchanges]
    assert planned == [(each.collective, each.ranks, each.row_bytes) for each in on(flags).sent[0]]
