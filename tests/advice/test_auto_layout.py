import json
import logging
from dataclasses import replace

import pytest

import seamline
from seamline.advice.command_line import flags_of
from seamline.cli.main import main
from seamline.engine.preparation import layout_search_spec
from tests.advice.models import H100
from tests.planning.families import CONFIGS, folder_with

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return folder_with(CONFIGS["qwen3_moe"], tmp_path)


@pytest.fixture
def steady_machine(monkeypatch):
    """A measurement differs a little each time, and could turn a close choice."""
    machine = replace(H100, shared=True, memory_gb_per_s=30, tflops={"bfloat16": 0.3}, prefill_rows=512)
    monkeypatch.setattr(layout_search_spec, "measure_local", lambda *_: machine)


def test_this_machine_is_measured_and_generate_runs_on_the_choice(model, capsys, caplog):
    flags = "--auto-layout --load-format dummy --transport local --input-ids 10 11 --max-new-tokens 3 --ignore-eos"
    with caplog.at_level(logging.WARNING):
        assert main(["generate", model, *flags.split(), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["output_ids"]) == 3
    assert "--auto-layout chose" in caplog.text


@pytest.mark.parametrize(
    ("words", "pinned", "expected"),
    [
        ("--tp-size 4", {"tp_size": 4}, {"tp_size": 4}),
        ("--ep-size 3", {"ep_size": 3}, {"ep_size": 3}),
        ("--dp-size 2 --enable-dp-attention", {"dp_size": 2, "enable_dp_attention": True}, {"attn_dp_size": 2}),
    ],
)
def test_the_engine_takes_the_first_choice_of_advise_with_the_flags_that_are_pinned(
    model, steady_machine, capsys, words, pinned, expected
):
    assert main(["advise", model, "--hardware", "local", "--threads", "2", "--json", *words.split()]) == 0
    first = json.loads(capsys.readouterr().out)["layouts"][0]
    flags = {"auto_layout": True, "load_format": "dummy", "transport": "local", "threads": 2}
    with seamline.Engine(model, **flags, **pinned) as engine:
        layout = engine.deployment.plan.layout
    assert flags_of(layout) == first["flags"]
    assert {name: getattr(layout, name) for name in expected} == expected


def test_compare_sets_the_choice_beside_one_rank(model, steady_machine, capsys, caplog):
    flags = "--auto-layout --tp-size 2 --load-format dummy --dtype float32 --transport local --json"
    assert main(["compare", model, *flags.split()]) == 0
    assert "--auto-layout chose" in caplog.text
    assert json.loads(capsys.readouterr().out)["first_diverging_stage"] is None


def test_a_bad_pin_is_refused_before_anything_is_measured(model, monkeypatch):
    monkeypatch.delattr(layout_search_spec, "measure_local")
    with pytest.raises(seamline.InputError, match="--ep-size cannot be 'two'"):
        seamline.Engine(model, auto_layout=True, ep_size="two")
