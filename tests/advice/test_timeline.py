import json
from collections import defaultdict
from itertools import pairwise

import pytest

import seamline
from seamline.cli.main import main
from seamline.executor import timeline
from tests.planning.families import CONFIGS, folder_with

SAMPLING = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 3}


@pytest.fixture
def model(tmp_path):
    return folder_with(CONFIGS["deepseek_v3"], tmp_path)


def tracks_in(path):
    """The slices of each rank's tracks, by their names. Perfetto needs those of one track to be disjoint or nested."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(event["name"], event["pid"], event.get("tid")): event.get("args", {}).get("name") for event in events}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            rank = names["process_name", event["pid"], 0].partition(",")[0]
            tracks[rank, event["pid"], names["thread_name", event["pid"], event["tid"]]].append(event)
    for slices in tracks.values():
        assert all(0 <= one["dur"] <= later["ts"] - one["ts"] + 0.01 for one, later in pairwise(slices))
    return tracks


def test_bench_writes_the_steps_branches_and_exchanges_of_all_rank_processes(model, tmp_path):
    sizes = "--input-len 9 --output-len 3 --concurrency 2 --rounds 1"
    assert main(f"bench {model} --load-format dummy --tp-size 2 {sizes} --trace {tmp_path / 'trace.json'}".split()) == 0
    tracks = {(rank, name): slices for (rank, _, name), slices in tracks_in(tmp_path / "trace.json").items()}
    for rank in ("rank 0", "rank 1"):
        assert [event["name"] for event in tracks[rank, "steps"]] == ["prefill", "decode", "decode"] * 4
        assert {"embedding", "self_attn", "mlp.experts", "head"} <= {
            e["name"] for e in tracks[rank, "branches, lane 0"]
        }
    # Neither rank can end a sum before the other has begun it, so this holds only if they read one clock.
    for ours, theirs in zip(tracks["rank 0", "exchanges, lane 0"], tracks["rank 1", "exchanges, lane 0"], strict=True):
        assert ours["name"] == theirs["name"]
        assert ours["ts"] + ours["dur"] >= theirs["ts"] or not ours["name"].startswith("all-reduce")


def test_tracing_changes_no_answer_and_the_file_is_whole_while_the_engine_runs(model, tmp_path):
    flags = {"tp_size": 2, "pp_size": 2, "dp_size": 2, "dwdp_size": 2, "enable_two_batch_overlap": True}
    answers = []
    for trace in (None, str(tmp_path / "trace.json")):
        with seamline.Engine(model, load_format="dummy", transport="local", exact=True, trace=trace, **flags) as engine:
            prompts = [[10, 11, 12], [13, 14, 15, 16]]
            results = engine.generate(input_ids=prompts, sampling_params=SAMPLING, return_logprob=True)
            answers.append([result["meta_info"]["output_token_logprobs"] for result in results])
            tracks = tracks_in(tmp_path / "trace.json") if trace else {}
    assert answers[0] == answers[1]
    assert len({process for _, process, name in tracks if name == "branches, lane 1"}) == 8


def test_a_timeline_stops_growing_at_its_limit(model, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_BYTES", 1000)
    with seamline.Engine(model, load_format="dummy", trace=str(tmp_path / "trace.json")) as engine:
        engine.generate(input_ids=[10, 11], sampling_params=SAMPLING)
    assert [len(slices) for key, slices in tracks_in(tmp_path / "trace.json").items() if key[2] == "steps"] == [1]


@pytest.mark.parametrize("name", ["absent/trace.json", ".", "config.json"])
def test_a_file_that_cannot_hold_a_timeline_is_refused_and_left_alone(model, tmp_path, name):
    with pytest.raises(seamline.InputError, match="--trace"):
        seamline.Engine(model, load_format="dummy", trace=str(tmp_path / name))
    assert json.loads((tmp_path / "config.json").read_text()) == CONFIGS["deepseek_v3"]


def test_compare_traces_the_layout_and_not_the_single_rank(model, tmp_path):
    flags = f"--load-format dummy --tp-size 2 --transport local --trace {tmp_path / 'trace.json'}"
    assert main(["compare", model, *flags.split()]) == 0
    steps = [
        (rank, len(slices)) for (rank, _, name), slices in tracks_in(tmp_path / "trace.json").items() if name == "steps"
    ]
    assert sorted(steps) == [("rank 0", 6), ("rank 1", 6)]
