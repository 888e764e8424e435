"""A layout flag with nothing to act on is said to have no effect, and is no error."""

import pytest

from seamline.planning.sweep import Setup
from tests.planning.families import decoder_of
from tests.support.oracle import assert_matches_expected


@pytest.mark.parametrize(
    ("family", "flags", "idle"),
    [
        ("llama", {"ep_size": 2, "gather_dtype": "fp8"}, ["--ep-size", "--gather-dtype"]),
        ("granite_moe", {"ep_size": 2, "moe_dense_tp_size": 1}, ["--moe-dense-tp-size"]),
        ("qwen3_moe", {"shared_experts_tp_size": 1}, ["--shared-experts-tp-size"]),
        ("deepseek_v3", {"enable_prefill_cp": True}, ["--enable-prefill-cp"]),
        ("deepseek_v3", {"ep_size": 2, "dwdp_size": 2}, ["--ep-size"]),
        ("deepseek_v3", {"ep_size": 2, "moe_a2a_backend": "alltoall", "shared_experts_tp_size": 1}, []),
    ],
)
def test_only_the_flags_that_change_nothing_are_named(family, flags, idle):
    notes = decoder_of(family).ineffective_flags(*Setup.from_flags(tp_size=2, **flags))
    assert [note.split()[0] for note in notes] == idle


def test_the_engine_says_so_and_runs(tiny, caplog):
    assert_matches_expected(tiny("llama"), tp_size=2, ep_size=2)
    assert "--ep-size has no effect: the model has no routed experts." in caplog.text
