"""`seamline compare`. That it names the stage of a real fault is in tests/system/layouts/test_deliberate_faults.py."""

import json
from dataclasses import replace

import pytest

from seamline.cli.main import main
from seamline.engine import comparison
from tests.support.adapters import written_by_module

pytestmark = pytest.mark.slow


def test_a_right_layout_has_no_diverging_stage(tiny, capsys):
    flags = ["--tp-size", "4", "--attn-cp-size", "2", "--enable-prefill-cp", "--pp-size", "2", "--json"]
    first_layers = ["--json-model-override-args", '{"num_hidden_layers": 2}']
    assert main(["compare", str(tiny("glm5_next")), *flags, *first_layers]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["first_diverging_stage"] is None
    assert 0 < report["max_logprob_difference"] < 1e-4


def test_in_exact_mode_there_is_no_difference_at_all(tiny, capsys):
    assert main(["compare", str(tiny("kimi_k3")), "--tp-size", "3", "--exact", "--transport", "local", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["max_logprob_difference"] == 0


def test_adapters_are_compared_too(tiny, monkeypatch, caplog):
    right, other = (f"a={written_by_module(tiny('llama'), seed)}" for seed in (0, 1))
    flags = ["--tp-size=2", "--exact", "--transport=local", "--threads=1", "--speculative-algorithm=NGRAM"]
    assert main(["compare", str(tiny("llama")), *flags, "--lora-paths", right]) == 0
    assert "The draft is left out" in caplog.text

    def with_another_adapter_on_one_rank(settings, prepare=comparison.prepare_deployment):
        return prepare(replace(settings, lora_paths=(other,)) if settings.layout.ranks == 1 else settings)

    monkeypatch.setattr(comparison, "prepare_deployment", with_another_adapter_on_one_rank)
    assert main(["compare", str(tiny("llama")), *flags, "--lora-paths", right]) == 1
