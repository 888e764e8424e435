"""The benchmark's arithmetic, on a made-up clock and made-up results."""

import itertools
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, TUNING
from benchmarks.drivers import serve
from benchmarks.quality import divergence
from benchmarks.report import report
from benchmarks.results import Results
from benchmarks.workloads import MODELS, USUAL, WORKLOADS, Timing
from seamline import _native


def time_arrivals(monkeypatch, arrivals, new_tokens):
    """Two requests, whose tokens arrive one second apart."""
    monkeypatch.setattr(serve, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    driver = SimpleNamespace(prepare=lambda *_: None, generate=lambda *_: arrivals)
    return Timing(**serve.timed(driver, [[1], [2]], new_tokens))


def test_decode_is_timed_from_the_last_first_token_and_counts_only_later_tokens(monkeypatch):
    timing = time_arrivals(monkeypatch, [(0, 1), (0, 2), (1, 1), (0, 3), (1, 3)], new_tokens=3)
    assert timing == Timing(first_s=3, total_s=5, late_tokens=3)
    assert WORKLOADS["batch"].rate(timing) == 1.5


def test_an_engine_that_stops_early_gets_no_figure(monkeypatch):
    with pytest.raises(RuntimeError, match="should have 2 tokens"):
        time_arrivals(monkeypatch, [(0, 1), (1, 1), (0, 2)], new_tokens=2)


def test_divergence_over_the_top_tokens_rises_to_the_full_one():
    p, q = np.random.default_rng(0).dirichlet(np.ones(50), size=2)
    ranked = sorted(zip(np.log(q), range(50), strict=True), reverse=True)
    few, many, whole = (divergence(np.log(p), ranked[:top]) for top in (5, 40, 50))
    assert 0 < few < many < whole == pytest.approx(p @ np.log(p / q))


def test_the_report_compares_medians_with_the_faster_peer_and_marks_mixed_runs(tmp_path, monkeypatch):
    results = Results(tmp_path / "results.json")
    assert chart(results) is None
    rates = {"seamline": [1, 140, 141], "llama.cpp": [100], "vllm": [70]}
    for model, workload, engine in itertools.product(MODELS, USUAL, rates):
        timing = {"first_s": 1, "total_s": 2, "late_tokens": 3}
        results.put("peers", model, workload, engine, tokens_per_s=rates[engine], timings=[timing])
    assert "| at least 1.3 / 1.5 | 1.40, met | 1.40, **not met** |" in report(results)
    assert "1.40" in "".join(ElementTree.fromstring(chart(results)).itertext())

    later = Results(results.path)
    monkeypatch.setattr(later, "_run", "another day")
    later.put("peers", "smollm2", "prefill", "vllm", tokens_per_s=[200])
    later.fail("peers", "granite", "prefill", "vllm")
    assert "| at least 1.3 / 1.5 | 0.700† | not measured |" in report(later)


@pytest.mark.parametrize(("isa", "dtype"), [("avx2", "float16"), ("avx512_bf16", "bfloat16"), ("neon", "bfloat16")])
def test_a_peer_takes_the_trials_of_its_own_instruction_set(isa, dtype, monkeypatch):
    assert TUNING.stem == _native.instruction_sets()[0]
    monkeypatch.setattr("benchmarks.contenders.TUNING", TUNING.with_stem(isa))
    assert CONTENDERS["vllm"].settings(MODELS["granite"], WORKLOADS["prefill"])["dtype"] == dtype
