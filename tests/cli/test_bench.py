import itertools
import json
from types import SimpleNamespace

import psutil
import pytest

from seamline.cli import bench
from seamline.cli.main import main
from tests.engine import byte_model

pytestmark = pytest.mark.slow

SIZES = ["--input-len", "20", "--output-len", "5", "--concurrency", "3", "--rounds", "2", "--load-format", "dummy"]


@pytest.fixture
def model(tmp_path):
    return str(byte_model.write(tmp_path))


def test_the_figures_follow_from_the_clock_and_memory_counts_the_ranks(model, capsys, monkeypatch):
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=itertools.count(step=0.25).__next__))
    assert main(["bench", model, *SIZES, "--tp-size", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("ttft_ms", "decode_tokens_per_s", "throughput_tokens_per_s")] == [250, 4, 4]
    assert 20e6 < report["peak_memory_bytes"] - psutil.Process().memory_full_info().pss < 1.4e9


def test_the_text_names_each_figure(model, capsys):
    assert main(["bench", model, *SIZES]) == 0
    names = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == ["load", "time to first token", "decode", "throughput", "peak memory"]


def test_a_size_that_cannot_be_measured_is_refused(model, capsys):
    assert main(["bench", model, "--output-len", "1"]) == 2
    assert "--output-len cannot be 1" in capsys.readouterr().err
