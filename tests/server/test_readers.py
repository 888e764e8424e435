"""The readers of reasoning and tool calls: what they find, and that no cutting of the text changes it."""

import json
import math
import random
from itertools import pairwise

import pytest

from seamline.server.logprobs import FLOOR, with_finite_logprobs
from seamline.server.reasoning import ReasoningParser
from seamline.server.tool_calls import GRANITE, HERMES, LLAMA, ToolCallParser

F = '{"name": "f", "arguments": {"x": 1}}'
CALL = ("f", {"x": 1})
FRAGMENTS = [F, f"[{F}]", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"]
FRAGMENTS += ["<", "</", "<tool", "think>", "{", "[", "]", ";", " ", "\n", "word"]


def read(reader, pieces):
    parts = [reader.read(piece, final=False) for piece in pieces[:-1]] + [reader.read(pieces[-1], final=True)]
    return "".join(first for first, _ in parts), [item for _, second in parts for item in second]


def calls_in(form, text):
    content, calls = read(ToolCallParser(form, {"f"}), [text])
    return content, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>{F}", "", [CALL]),
        (HERMES, f"Before <tool_call>{F}</tool_call> after", "Before after", [CALL]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}', "", [CALL]),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"x": "</tool_call>\n"}}',
            "",
            [("f", {"x": "</tool_call>\n"})],
        ),
        (HERMES, f"<tool_call>oops</tool_call>\n<tool_call>{F}", "<tool_call>oops</tool_call>", [CALL]),
        (LLAMA, ' {"name": "f", "parameters": {"x": 1}}', "", [CALL]),
        (GRANITE, f"<tool_call>[{F}, {F}]", "", [CALL, CALL]),
        (GRANITE, f"[{F}]", "", [CALL]),
    ],
)
def test_calls_are_found_as_models_write_them(form, text, content, calls):
    assert calls_in(form, text) == (content, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA, GRANITE])
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["f"]}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": "\\ud83d"}}',
        F[:-1],
        "[]",
        "[" * 5000,
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_content(form, text):
    for whole in (text, f"Look: {form.markers[0]} {text} "):
        assert calls_in(form, whole) == (whole, [])


@pytest.mark.parametrize("form", [HERMES, LLAMA, GRANITE])
def test_each_form_reads_what_it_writes(form):
    calls = [CALL, ("f", {"é": ["; ", {"}": None}]})]
    assert calls_in(form, form.write(calls)) == ("", calls)


def test_no_cutting_changes_what_is_read():
    readers = [lambda form=form: ToolCallParser(form, {"f"}) for form in (HERMES, LLAMA, GRANITE)]
    readers += [lambda opened=opened: ReasoningParser(opened=opened) for opened in (False, True)]
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 7)))
        edges = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice((1, 4, 60)))), len(text)]
        pieces = [text[start:end] for start, end in pairwise(edges)]
        for make in readers:
            assert read(make(), pieces) == read(make(), [text]), pieces


def test_minus_infinity_becomes_a_floor():
    entries = [(None, 1, None), (-math.inf, 2, None), (-0.5, 3, None)]
    floored = [(None, 1, None), (FLOOR, 2, None), (-0.5, 3, None)]
    meta = with_finite_logprobs({"input_token_logprobs": entries, "input_top_logprobs": [None, entries]})
    assert meta == {"input_token_logprobs": floored, "input_top_logprobs": [None, floored]}
