"""What holds for every kernel, on every instruction set that this CPU can run."""

from inspect import getmembers

import pytest
import torch

from seamline.kernels.definitions import Kernels
from tests.kernels.cases import CASES
from tests.kernels.rig import INSTRUCTION_SETS, REFERENCE, Rig, assert_same_bits, cpu

ROWS = 53
ROWWISE = [name for name, case in CASES.items() if case.rowwise]


def with_surroundings(outputs):
    """An output is some columns of a wider buffer, whose other columns no kernel may touch."""
    return [output if output._base is None else output._base for output in outputs]


@pytest.mark.parametrize("rows", [0, 1, ROWS])
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_reference_and_gives_the_same_bits_on_every_instruction_set(name, rows):
    case = CASES[name]
    expected = with_surroundings(Rig(REFERENCE, rows).run(case.call))
    widest, *others = (with_surroundings(Rig(cpu(isa), rows).run(case.call)) for isa in INSTRUCTION_SETS)
    torch.testing.assert_close(widest, expected, rtol=2e-5, atol=case.tolerance, equal_nan=True)
    for outputs in others:
        assert_same_bits(outputs, widest)


@pytest.mark.parametrize("name", [name for name in CASES if "bfloat16" in name or "matmul_" in name])
def test_bfloat16_dot_instructions_lose_only_the_rounding_of_their_inputs(name):
    case = CASES[name]
    expected, outputs = (Rig(cpu(dtype=dtype), ROWS).run(case.call) for dtype in ("float32", "bfloat16"))
    torch.testing.assert_close(outputs, expected, rtol=2**-6, atol=2**-5, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_threads_change_no_bit(name, dtype):
    call = CASES[name].call
    assert_same_bits(*(Rig(cpu(threads=threads, dtype=dtype), ROWS).run(call) for threads in (1, 3)))


@pytest.mark.parametrize("name", ROWWISE)
def test_a_row_has_the_same_bits_in_any_batch(name):
    call = CASES[name].call
    for backend in (cpu(dtype="bfloat16"), *map(cpu, INSTRUCTION_SETS[:-1])):
        together = Rig(backend, ROWS).run(call)
        for picked in ([31], [40, 2], [9, 8, 7, 30, 31], list(range(50, 33, -1))):
            apart = Rig(backend, ROWS, picked).run(call)
            assert_same_bits([output[: len(picked)] for output in apart], [output[picked] for output in together])


def test_every_kernel_has_a_case():
    called = set()
    for case in CASES.values():
        rig = Rig(REFERENCE, 0)
        case.call(rig)
        called |= {op.func.__name__ for op in rig.kernels.ops}
    defined = {name for name, member in getmembers(Kernels) if hasattr(member, "__wrapped__")}
    assert called == defined
