"""`seamline.Engine`, called as SGLang's engine is."""

import inspect
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import llguidance
import pytest

import seamline
from tests.server.puppet import BOS
from tests.support.adapters import random_adapter
from tests.support.oracle import GREEDY, TOLERANCE, error_of, reference_logprobs
from tests.system.interface.inside import watching
from tests.system.interface.scores import TEXT, start

pytestmark = pytest.mark.slow

SHORT = GREEDY | {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def engine(talking):
    with start(talking, exact=True) as engine:
        yield engine


def test_three_names_are_public_and_the_docs_call_the_rest_internal():
    assert sorted(seamline.__all__) == ["Engine", "EngineError", "InputError"]
    assert all(inspect.isclass(getattr(seamline, name)) for name in seamline.__all__)
    assert issubclass(seamline.InputError, ValueError)
    assert "is internal" in (Path(__file__).parents[3] / "docs" / "python.md").read_text()


def test_a_call_with_every_argument_named_gives_transformers_logprobs_and_leaving_shuts_down(tiny):
    folder, prompts = tiny("llama"), [[1, 2, 3], [4, 5]]
    with seamline.Engine(model_path=str(folder), tp_size=4, attn_dp_size=2, transport="local", threads=1) as engine:
        results = engine.generate(
            input_ids=prompts,
            sampling_params={"temperature": 0, "max_new_tokens": 32, "ignore_eos": True},
            return_logprob=True,
            top_logprobs_num=5,
        )
    for prompt, result in zip(prompts, results, strict=True):
        assert result.keys() == {"text", "output_ids", "meta_info"}
        assert error_of(folder, prompt, result) < TOLERANCE
        best = reference_logprobs(folder, (*prompt, *result["output_ids"][:-1]))[len(prompt) - 1 :].topk(5).values
        found = [[logprob for logprob, _, _ in top] for top in result["meta_info"]["output_top_logprobs"]]
        assert found == [pytest.approx(row, abs=TOLERANCE) for row in best.tolist()]
    with pytest.raises(seamline.EngineError, match="shut down"):
        engine.generate(input_ids=[1])


def test_one_text_gives_one_result_and_a_list_of_texts_a_list(engine):
    by_ids = engine.generate(input_ids=[[BOS, *b"Hi"], [BOS, *b"Ho ho"]], sampling_params=SHORT)
    assert by_ids[0] != by_ids[1]
    assert engine.generate(prompt=["Hi", "Ho ho"], sampling_params=SHORT) == by_ids
    assert engine.generate(prompt="Hi", sampling_params=SHORT) == by_ids[0]
    assert engine.generate(prompt=["Hi"], sampling_params=SHORT) == by_ids[:1]


def test_logprobs_come_only_on_request_as_triples_whose_text_is_none_until_asked_for(engine):
    def info(**options):
        return engine.generate("Hi", {"regex": "ok", "max_new_tokens": 2}, **options)["meta_info"]

    assert not [key for key in info() if "logprobs" in key]
    assert "output_top_logprobs" not in info(return_logprob=True)
    plain, spelled = (info(return_logprob=True, return_text_in_logprobs=asked) for asked in (False, True))
    first, second = (logprob for logprob, _, _ in plain["output_token_logprobs"])
    assert plain["output_token_logprobs"] == [(first, ord("o"), None), (second, ord("k"), None)]
    assert spelled["output_token_logprobs"] == [(first, ord("o"), "o"), (second, ord("k"), "k")]


def test_each_sampling_number_reaches_the_draw_as_given(tiny):
    """That a draw then follows transformers' chances is in tests/kernels/test_sampling.py."""
    given = {"temperature": 0.75, "top_k": 7, "top_p": 0.5, "min_p": 0.25}
    with watching() as inside, start(tiny("llama")) as engine:
        engine.generate(input_ids=TEXT, sampling_params=given | {"max_new_tokens": 1})
    [[step]] = inside.steps.values()
    [draw] = step.groups[0][0].sample_requests
    assert {key: getattr(draw, key) for key in given} == given


def test_one_adapters_name_serves_every_prompt_of_a_batch(tiny):
    adapter, prompts = random_adapter(tiny("llama_biased")), [TEXT[:9], TEXT[:4]]
    with start(tiny("llama_biased"), lora_paths=[f"tuned={adapter}"]) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=SHORT, lora_path="tuned", return_logprob=True)
    assert max(map(error_of, [adapter] * 2, prompts, results)) < TOLERANCE


def test_warm_up_loads_what_the_first_grammar_needs(talking):
    with patch.object(llguidance, "LLTokenizer", wraps=llguidance.LLTokenizer) as index, start(talking) as engine:
        assert index.call_count == 0
        engine.warm_up()
        assert index.call_count == 1
        assert engine.generate("Hi", {"regex": "ok"})["text"] == "ok"
        assert index.call_count == 1


def test_a_starting_engine_checks_requests_before_it_reads_a_weight(tiny):
    with watching() as inside:
        with seamline.Engine.starting(tiny("llama"), threads=1) as engine:
            requests = engine.prepare(None, SHORT, TEXT)
            assert not inside.read
            with pytest.raises(seamline.EngineError, match="no weights yet"):
                list(engine.run(engine.prepare(None, SHORT, TEXT)))
        with engine:
            assert inside.read
            assert [len(result["output_ids"]) for result in engine.run(requests)] == [3]


def test_torchruns_variables_tell_an_engine_its_host(tiny, monkeypatch):
    """It is stopped before it meets the others. `make sweep-hosts` runs torchrun itself."""
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "5000", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with patch("seamline.engine.engine.deploy", side_effect=InterruptedError) as deploy, suppress(InterruptedError):
        seamline.Engine(tiny("llama"), tp_size=2)
    settings = deploy.call_args.args[0]
    assert (settings.nnodes, settings.node_rank, settings.dist_init_addr) == (2, 1, "127.0.0.1:5000")


def test_it_runs_as_in_a_notebook(tiny):
    """There the code has no file, an event loop is always running, and stdout has no descriptor."""
    cell = f"""
import asyncio, contextlib, io, seamline

async def cell():
    with seamline.Engine(model_path={str(tiny("llama"))!r}, tp_size=2, exact=True) as engine:
        asked = {{"input_ids": {TEXT[:5]}, "sampling_params": {SHORT}}}
        return [engine.generate(**asked)["output_ids"], (await engine.async_generate(**asked))["output_ids"]]

with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    found = asyncio.run(cell())
print(found)
"""
    done = subprocess.run([sys.executable, "-"], input=cell, capture_output=True, text=True, timeout=120, check=True)
    with start(tiny("llama"), exact=True) as engine:
        assert done.stdout == f"{[engine.generate(None, SHORT, TEXT[:5])['output_ids']] * 2}\n"
