"""Each rank's count of the bytes that it sends, against the audit, which reads the rows as each exchange starts."""

import random
from collections import Counter

import pytest

import seamline
from seamline.executor.runner import ModelRunner
from seamline.executor.traffic import _RoutedSends
from tests.planning.families import CONFIGS, folder_with

ALL_TO_ALL = {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall"}
PREFILL_CP = {"attn_cp_size": 2, "enable_prefill_cp": True}
CASES = {
    "one rank": ("llama", {}),
    "fused reduces": ("granite_moe", {"tp_size": 3}),
    "dispatch in two lanes": ("granite_moe", ALL_TO_ALL | {"enable_two_batch_overlap": True, "exact": True}),
    "dispatch in a split prefill": ("qwen3_moe", ALL_TO_ALL | {"split_prefill_layers": 1}),
    "dispatch with padding": ("granite_moe", ALL_TO_ALL | {"pad_steps": True}),
    "dispatch without replay": ("granite_moe", ALL_TO_ALL | {"disable_replay": True, "gather_dtype": "fp8"}),
    "fetched weights": ("qwen2_moe", {"tp_size": 3, "dwdp_size": 3, "pp_size": 2}),
    "keys and squares": ("falcon_h1", PREFILL_CP | {"tp_size": 4}),
    "indices over a cut": ("hunyuan_v4", PREFILL_CP | {"tp_size": 2, "pp_size": 3}),
}


@pytest.fixture
def runners(monkeypatch):
    """Those of every engine that starts in this process."""
    made, initialize = [], ModelRunner.__init__

    def remember(runner, *arguments):
        initialize(runner, *arguments)
        made.append(runner)

    monkeypatch.setattr(ModelRunner, "__init__", remember)
    return made


def audited_bytes(runner):
    totals = Counter()
    for lane in [*runner._recorder._lanes, *runner._recorder._split_prefill_lanes]:
        for (collective, _), size in lane.audit.sent.items():
            totals[collective.value] += size
    return +totals


def assert_counts_match_the_audit(family, flags, runners, tmp_path):
    rng = random.Random(0)
    prompts = [rng.choices(range(10, 250), k=length) for length in (23, 1, 9)]
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 3}
    common = {"load_format": "dummy", "transport": "local", "threads": 1, "audit": True, "max_total_tokens": 256}
    with seamline.Engine(folder_with(CONFIGS[family], tmp_path), chunked_prefill_size=16, **common, **flags) as engine:
        engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
        reported = engine.stats().collective_bytes

    assert len(runners) == flags.get("tp_size", 1) * flags.get("pp_size", 1)
    for runner in runners:
        counted = +Counter(runner._traffic.totals())
        assert counted == audited_bytes(runner)
        assert bool(counted) == (len(runners) > 1)
    assert reported == sum(map(audited_bytes, runners), Counter())


@pytest.mark.parametrize("case", CASES)
def test_each_rank_counts_the_bytes_that_the_audit_sees(case, runners, tmp_path):
    assert_counts_match_the_audit(*CASES[case], runners, tmp_path)


@pytest.mark.parametrize("case", ["dispatch with padding", "dispatch in a split prefill"])
def test_a_dispatch_counts_the_same_when_it_is_summed_in_tensors_as_on_a_gpu(case, runners, tmp_path, monkeypatch):
    initialize = _RoutedSends.__init__

    def without_numpy(sends, *arguments):
        initialize(sends, *arguments)
        sends._arrays = None

    monkeypatch.setattr(_RoutedSends, "__init__", without_numpy)
    assert_counts_match_the_audit(*CASES[case], runners, tmp_path)
    assert all(runner._traffic._routed_on_device for runner in runners)


def test_ranks_in_processes_report_the_same_bytes_as_ranks_in_this_one(tmp_path):
    folder = folder_with(CONFIGS["granite_moe"], tmp_path)
    flags = {"load_format": "dummy", "threads": 1, "tp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall"}
    reported = {}
    for transport in ("local", "shm"):
        with seamline.Engine(folder, transport=transport, **flags) as engine:
            engine.generate(input_ids=list(range(10, 30)), sampling_params={"temperature": 0, "max_new_tokens": 3})
            reported[transport] = engine.stats().collective_bytes
    assert reported["shm"] == reported["local"]
    assert reported["shm"]["all-to-all"] > 0
