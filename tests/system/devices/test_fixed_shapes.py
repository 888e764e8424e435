"""The reference kernels as a device runs them: on whole buffers, and with no help from the host."""

import random

import pytest
import torch

from seamline.kernels.reference.backend import ReferenceBackend
from seamline.kernels.reference.linear import weights_of
from seamline.kernels.reference.sampling import start_sampling
from seamline.kernels.sampling import SampleRequest
from tests.kernels.cases import CASES
from tests.kernels.drawn_formats import draw_format, draw_rows, packed
from tests.kernels.rig import REFERENCE, Rig
from tests.system.devices.rehearsal import HostReadError, fix_shapes, forbid_host_reads, without_the_host

# A matmul is the same few lines at every size and format.
NAMES = [name for name in CASES if "matmul" not in name or ("bfloat16" in name and "several" not in name)]


@pytest.mark.parametrize("name", NAMES)
def test_dead_rows_are_neither_written_nor_felt(name, monkeypatch):
    def whole_buffers(rows):
        return [out if out._base is None else out._base for out in Rig(REFERENCE, rows).run(CASES[name].call)]

    expected = [whole_buffers(rows) for rows in (0, 9)]
    fix_shapes(monkeypatch.setattr)
    forbid_host_reads(monkeypatch.setattr)
    torch.testing.assert_close([whole_buffers(rows) for rows in (0, 9)], expected, rtol=2e-5, atol=2e-5, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_runs_on_a_device_that_has_no_values(name):
    """A tensor that was left on the CPU would raise too."""
    assert all(out.is_meta for out in Rig(ReferenceBackend("meta"), 3).run(CASES[name].call))


@pytest.mark.parametrize("seed", range(12))
def test_any_format_is_unpacked_on_its_device_with_nothing_from_the_host(seed):
    format = draw_format(random.Random(seed))
    matrix = packed(ReferenceBackend("meta"), [draw_rows(format, 5, 40, seed)], format, 8)
    with without_the_host():
        assert weights_of(matrix, 0).is_meta


def test_sampling_reads_nothing_until_it_is_asked():
    edits = {"repeated": [1, 2], "repetition_penalty": 1.5, "bias": {3: 1.0}, "allowed": b"\x0f"}
    draws = [
        SampleRequest(0),
        SampleRequest(1, scored_token=2, logprob=True),
        SampleRequest(2, temperature=1.0, top_p=0.9, top_logprobs=2, **edits),
    ]
    read = start_sampling(torch.empty(4, 50, device="meta"), draws)
    with pytest.raises(NotImplementedError, match="meta"):
        read()


@pytest.mark.parametrize(
    "read",
    [int, bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x[[0]], lambda x: x[:x]],
)
def test_the_check_sees_a_read(read):
    x = torch.ones(1, dtype=torch.int32)
    with pytest.raises(HostReadError), without_the_host():
        read(x)
