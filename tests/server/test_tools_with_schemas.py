"""`tools` beside `response_format`: the model's own first token decides between a call and an answer."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.in_process import client_of
from tests.server.puppet import IDS, SCRIPTS, say
from tests.server.served import WEATHER, events

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300}
# It starts as a call without a marker does.
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["Ann", "Bob"]}, "sunny": {"type": "boolean"}},
    "required": ["name", "sunny"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "report", "schema": ANSWER}}
PARIS, ROME = ({"city": city} for city in ("Paris", "Rome"))
CALLING = {"hermes": SCRIPTS["hermes"][2:6], "llama3": SCRIPTS["llama3"][:2], "granite": SCRIPTS["granite"]}
THOUGHT = SCRIPTS["thinks"][:-1]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}}
NAMED = {"type": "function", "function": {"name": "weather"}}


def turn(client, **fields):
    """The reasoning, the content and the calls' arguments, as OpenAI's client reads them from a reply or a stream."""

    def gist(choice):
        calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
        assert choice.finish_reason == ("tool_calls" if calls else "stop"), choice
        return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls

    body = CHAT | {"tools": [WEATHER], "response_format": FORMAT} | fields
    whole = ChatCompletion.model_validate(client.post("/v1/chat/completions", json=body).raise_for_status().json())
    stream = ChatCompletionStreamState()
    for event in events(client.post("/v1/chat/completions", json=body | {"stream": True})):
        stream.handle_chunk(ChatCompletionChunk.model_validate(event))
    assert gist(stream.current_completion_snapshot.choices[0]) == gist(whole.choices[0])
    return gist(whole.choices[0])


@pytest.fixture(scope="module", params=CALLING)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def client(engine, form):
    with client_of(engine, tool_call_parser=form) as entered:
        yield entered


@pytest.mark.parametrize("thinks", [False, True])
def test_a_model_that_begins_a_call_makes_it_and_one_that_answers_fits_the_schema(client, form, thinks):
    thought, reasoning = (THOUGHT, "Hmm, so.") if thinks else ([], "")
    calls = [PARIS, ROME] if form == "granite" else [PARIS]
    calling = say([*thought, *CALLING[form]])
    for choice in (None, "auto", ALLOWED):
        assert turn(client, tool_choice=choice, **calling) == (reasoning, "", calls)
    assert turn(client, response_format={"type": "json_object"}, **calling) == (reasoning, "", calls)

    answering = say(thought) | {"logit_bias": say(thought)["logit_bias"] | dict.fromkeys(b"{nA", 90)}
    for choice, fields in (("auto", answering), ("none", answering), ("none", calling)):
        thoughts, content, made = turn(client, tool_choice=choice, **fields | {"enable_thinking": thinks})
        jsonschema.validate(json.loads(content), ANSWER)
        assert (thoughts, made) == (reasoning, [])
    for choice in ("required", NAMED):
        thoughts, content, made = turn(client, tool_choice=choice, **answering)
        assert (thoughts, content) == (reasoning, "")
        assert made
        assert all(call in (PARIS, ROME) for call in made)


def test_a_random_model_gives_a_whole_call_or_a_valid_answer(client):
    kinds = set()
    for seed in range(8):
        opening = {IDS[marker]: 3 for marker in (b"<tool_call>", b"<|python_tag|>", b"<|tool_call|>", b"{")}
        opening |= dict.fromkeys(b"nA", 8)
        fields = {"seed": seed, "enable_thinking": False, "parallel_tool_calls": False, "logit_bias": opening}
        _, content, calls = turn(client, temperature=3, **fields)
        if calls:
            assert (content, calls) in (("", [PARIS]), ("", [ROME]))
        else:
            jsonschema.validate(json.loads(content), ANSWER)
        kinds.add(bool(calls))
    assert kinds == {False, True}


def test_parameters_that_cannot_be_enforced_are_refused_only_if_they_must_hold(client, form):
    function = WEATHER["function"] | {"parameters": {"type": "object", "not": {"minProperties": 3}}}
    assert turn(client, tools=[{"function": function}], **say(CALLING[form]))[2][0] == PARIS
    body = CHAT | {"tools": [{"function": function | {"strict": True}}]}
    assert client.post("/v1/chat/completions", json=body).status_code == 400


@pytest.mark.parametrize("beginning", ["own", "after text"])
def test_a_strict_function_holds_a_free_model_to_its_parameters(client, form, beginning):
    parameters = WEATHER["function"]["parameters"] | {"properties": {"city": {"const": "Oslo"}}}
    strict = {"function": WEATHER["function"] | {"strict": True, "parameters": parameters}}
    text = ["Let me look."] if beginning == "after text" else []
    fields = {"tools": [strict], "response_format": None, "parallel_tool_calls": False}
    assert turn(client, **fields, **say([*text, CALLING[form][0]])) == ("", "".join(text), [{"city": "Oslo"}])
    assert turn(client, **fields, **say(["Paris"])) == ("", "Paris", [])
