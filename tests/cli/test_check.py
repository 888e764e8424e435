import json

import pytest

from seamline.blocks.decoder import Decoder
from seamline.cli.main import main
from seamline.planning.declarations import Collective
from seamline.planning.sweep import all_layouts
from tests.planning.edits import drop, edited
from tests.planning.families import CONFIGS, folder_with


@pytest.fixture
def model(tmp_path):
    return folder_with(CONFIGS["llama"], tmp_path)


@pytest.fixture
def planner_drops_a_sum_on_plain_tp(monkeypatch):
    right = Decoder.plan

    def wrong(decoder, layout, numerics):
        plain = layout.attention_tp == layout.residual_span(layout.batches[0]) == 2
        plan = right(decoder, layout, numerics)
        return edited(plan, "layers.0.mlp", drop(Collective.ALL_REDUCE)) if plain else plan

    monkeypatch.setattr(Decoder, "plan", wrong)


def test_one_layout_is_proved_from_the_config_alone(model, capsys):
    assert main(["check", model, "--tp-size", "8", "--attn-dp-size", "2", "--ep-size", "2"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "--ep-size has no effect: the model has no routed experts.",
        "Proved 1 of 1 layout, for 2 mixes of batches.",
    ]


def test_all_layouts_are_counted_in_json(model, capsys):
    assert main(["check", model, "--all-layouts", "--max-ranks", "3", "--json"]) == 0
    result, layouts = json.loads(capsys.readouterr().out), len(list(all_layouts(3)))
    assert (result["layouts"], result["proved"], result["failed"]) == (layouts, layouts, 0)


@pytest.mark.usefixtures("planner_drops_a_sum_on_plain_tp")
def test_a_failure_exits_with_1_and_names_the_layout_the_stage_and_the_rank(model, capsys):
    assert main(["check", model, "--tp-size", "2"]) == 1
    layout, error, summary = capsys.readouterr().out.splitlines()
    assert layout == "Failed on --tp-size 2"
    assert error.startswith("  layers.0.mlp, rank 0 (whole), at Update: in self_attn of layers.0.self_attn")
    assert summary.startswith("Proved 0 of 1 layout")


@pytest.mark.usefixtures("planner_drops_a_sum_on_plain_tp")
def test_a_sweep_goes_on_after_a_failure_and_gives_flags_that_repeat_it(model, capsys):
    assert main(["check", model, "--all-layouts", "--max-ranks", "2", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["failed"] == len(result["failures"]) == result["layouts"] - result["proved"] < result["layouts"]
    assert main(["check", model, *result["failures"][-1]["flags"]]) == 1
    assert result["failures"][-1]["error"] in capsys.readouterr().out


def test_a_quantised_checkpoint_is_proved_with_a_note(tmp_path, capsys):
    model = folder_with(CONFIGS["llama"] | {"quantization_config": {"quant_method": "bitsandbytes"}}, tmp_path)
    assert main(["check", model, "--json"]) == 0
    [note] = json.loads(capsys.readouterr().out)["notes"]
    assert "bitsandbytes" in note


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-ranks 4", "--max-ranks bounds --all-layouts"),
        ("--all-layouts --max-ranks 0", "--max-ranks cannot be 0"),
        ("--all-layouts --max-ranks 5000", "from 1 to 4096"),
        ("--all-layouts --tp-size 2", "Leave out --tp-size 2"),
        ("--tp-size 6 --attn-dp-size 4", "--attn-dp-size 4 cannot split 6 ranks"),
    ],
)
def test_bad_flags_exit_with_2_and_say_why(model, capsys, flags, message):
    assert main(["check", model, *flags.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


@pytest.mark.parametrize("command", ["plan", "check", "advise"])
def test_a_misspelt_override_is_noted(command, tmp_path, capsys):
    folder = folder_with(CONFIGS["llama"], tmp_path)
    assert main([command, str(folder), "--json-model-override-args", '{"num_hiden_layers": 2}', "--json"]) == 0
    assert any("Did you mean num_hidden_layers?" in note for note in json.loads(capsys.readouterr().out)["notes"])
