"""Drawn integer formats, with every kind of code and scale, against their weights in float32."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from seamline.kernels.formats import FLOAT32, Scales, integers
from seamline.kernels.load_formats import INT4_TABLE
from seamline.kernels.operands import Activation, Rows
from seamline.kernels.quantized_rows import QuantizedRows
from tests.kernels.drawn_formats import WIDE_TABLE, draw_format, draw_rows, packed
from tests.kernels.rig import INSTRUCTION_SETS, REFERENCE, Rig, assert_same_bits, cpu

SEEDS = range(60)


def rows(data):
    return Rows(data, torch.tensor(len(data)).int())


def product(backend, x, matrix, dtype=torch.float32):
    rig, out = Rig(backend, 0), rows(torch.empty(len(x), matrix.width, dtype=dtype))
    rig.kernels.matmul(rows(x), matrix, out)
    return rig.run(lambda _: [out])[0]


def normal(*shape):
    return Rig(REFERENCE, 0).normal(*shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_packing_loses_nothing_and_floats_give_the_bits_of_the_float32_copy(seed):
    rng = random.Random(seed)
    format, inputs = draw_format(rng), rng.choice([1, 40, 256, 300])
    stored, x = draw_rows(format, 45, inputs, seed), normal(8, inputs) / 1e6
    for backend in (REFERENCE, *map(cpu, INSTRUCTION_SETS)):
        matrix, copy = packed(backend, [stored], format, 24), packed(backend, [stored.float()], FLOAT32, 24)
        rig, out = Rig(backend, 0), rows(torch.empty(45, inputs))
        rig.kernels.lookup(matrix, torch.arange(45).int(), 0, out)
        assert torch.equal(rig.run(lambda _, out=out: [out])[0], stored.float())
        for dtype in (torch.float32, torch.float64):
            assert torch.equal(product(backend, x, matrix, dtype), product(backend, x, copy, dtype))


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_inputs_lose_only_their_rounding_with_the_same_bits_in_any_batch_and_on_any_cpu(seed):
    rng = random.Random(seed)
    format, grain = replace(draw_format(rng), rounds_inputs=True), rng.choice([16, 32, 48, 128])
    stored, x = draw_rows(format, 45, 300, seed), normal(15, 300) / 1e5
    expected = x.double() @ stored.float().double().T
    for dtype in (torch.float32, torch.float64):
        results = []
        for backend in map(cpu, INSTRUCTION_SETS):
            matrix = packed(backend, [stored], format, grain)
            results.append(product(backend, x, matrix, dtype))
            results.append(torch.cat([product(backend, part, matrix, dtype) for part in x.split([1, 2, 3, 4, 5])]))
        assert_same_bits(results[1:], results[:1] * (len(results) - 1))
        assert (results[0] - expected).norm() < 0.008 * expected.norm()


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_shards_that_begin_within_a_block_add_up_to_the_bits_of_the_whole(seed):
    rng = random.Random(seed)
    format, grain = replace(draw_format(rng), rounds_inputs=True), rng.choice([16, 24, 32, 64])
    stored, x = draw_rows(format, 45, 300, seed), normal(9, 300) / 1e5
    shards = []
    for start, stop in pairwise([0, grain, 4 * grain, 300]):
        shard = stored.columns(range(start, stop), format.aligned(start))
        shards.append(product(cpu(), x[:, start:stop], packed(cpu(), [shard], shard.format, grain), torch.float64))
    assert_same_bits([sum(shards)], [product(cpu(), x, packed(cpu(), [stored], format, grain), torch.float64)])


@pytest.mark.parametrize("block", [16, 32, 128])
def test_inputs_that_are_sorted_by_group_give_the_bits_of_a_matrix_that_was_stored_so(block):
    in_order = replace(integers("any", 4, Scales("float16", block)), rounds_inputs=True)
    act_order = replace(in_order, groups=-(-300 // block), sorts_inputs=True)
    rig, x = Rig(REFERENCE, 0), normal(9, 300)
    halves, expected = [], 1
    for seed in (0, 1):  # a gate and an up, each in an order of its own
        stored, group_of = draw_rows(in_order, 40, 300, seed), rig.shuffled(300) // block
        order = group_of.argsort(stable=True)
        halves.append(QuantizedRows(act_order, stored.codes[:, order.argsort()], stored.planes, group_of))
        expected = expected * product(cpu(), x[:, order], packed(cpu(), [stored], in_order, 32))
    for backend in map(cpu, INSTRUCTION_SETS):
        matrix = packed(backend, halves, replace(act_order, up=act_order), 32, Activation("identity"))
        assert torch.equal(product(backend, x, matrix), expected)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_the_halves_of_a_gated_matrix_may_differ(seed):
    rng = random.Random(seed)
    gate, up = (replace(draw_format(rng), rounds_inputs=seed % 4 > 0) for _ in range(2))
    parts = [draw_rows(gate, 40, 160, seed), draw_rows(up, 40, 160, seed + 1)]
    x, activation = normal(9, 160), Activation("identity")
    expected = (x @ parts[0].float().T) * (x @ parts[1].float().T)
    for backend in (REFERENCE, *map(cpu, INSTRUCTION_SETS)):
        matrix = packed(backend, parts, replace(gate, up=up), 32, activation)
        for count in (1, 9):
            assert (product(backend, x[:count], matrix) - expected[:count]).norm() < 0.03 * expected[:count].norm()


@pytest.mark.parametrize("block", [16, 32])
@pytest.mark.parametrize(
    ("bits", "zero", "table"),
    [
        (4, 0, ()),
        (5, 0, ()),
        (5, 16, ()),
        (6, 0, ()),
        (6, 32, ()),
        (8, 128, ()),
        (4, 0, INT4_TABLE),
        (4, 0, WIDE_TABLE),
    ],
)
def test_the_largest_codes_times_the_largest_inputs_do_not_overflow(bits, zero, table, block):
    format = replace(integers("any", bits, Scales("float32", block)), zero=zero, table=table, rounds_inputs=True)
    codes = torch.tensor([[0], [(1 << bits) - 1]]).byte().repeat(1, 64)
    stored = QuantizedRows(format, codes, (torch.ones(2, 64 // block),))
    x = torch.linspace(-1, 1, 41)[:, None].repeat(1, 64)
    x[:, ::32] = 1
    for backend in map(cpu, INSTRUCTION_SETS):
        matrix = packed(backend, [stored], format, 32)
        tolerance = 64 / 126 * stored.float().abs().max()
        torch.testing.assert_close(product(backend, x, matrix), x @ stored.float().T, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["e4m3", "e8m0"])
def test_every_scale_of_8_bits_has_its_value(dtype):
    format = integers("any", 4, Scales(dtype, 32))
    stored = QuantizedRows(format, torch.full((256, 32), 9).byte(), (torch.arange(256).byte()[:, None],))
    for backend in map(cpu, INSTRUCTION_SETS):
        rig, out = Rig(backend, 0), rows(torch.empty(256, 32))
        rig.kernels.lookup(packed(backend, [stored], format, 32), torch.arange(256).int(), 0, out)
        torch.testing.assert_close(rig.run(lambda _, out=out: [out])[0], stored.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 7}, "8 bits a code"),
        ({"scales": (Scales("float16", 24),)}, "a power of two"),
        ({"minima": (Scales("float16", 64),)}, "one finest block"),
        ({"table": (1, 2, 3)}, "a table of 16 bytes"),
        ({"scales": (Scales("float16", 32),) * 3}, "at most two levels"),
    ],
)
def test_a_format_that_the_kernels_cannot_take_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        cpu().pack([], (1, 4, 64), replace(integers("any", 4, Scales("float16", 32)), **changes), 32, False)
