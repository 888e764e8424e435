"""Text on its way in and out. A regex that allows one string makes the random model say it, a byte at a time."""

import json
import random
import shutil
from itertools import pairwise

import pytest

import seamline
from seamline.checkpoint.locate import locate
from seamline.engine.requests.detokenizer import Detokenizer, TextRules
from seamline.engine.requests.tokenizer import Tokenizer
from tests.engine.byte_model import BOS, END_OF_TURN, EOS
from tests.support.families import GRANITE, SMOLLM2

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hi"}]


def say(engine, text, **sampling):
    """The streamed texts, which must only grow, and end as the unstreamed result does."""
    sampling = {"regex": text, "temperature": 0} | sampling
    *earlier, last = engine.generate("x", sampling, stream=True)
    assert last == engine.generate("x", sampling) | {"index": 0}
    assert all(last["text"].startswith(result["text"]) for result in earlier)
    return [result["text"] for result in (*earlier, last)], last["meta_info"]["finish_reason"]


def test_a_character_that_spans_tokens_is_sent_whole(byte_engine):
    assert say(byte_engine, "a😀b")[0] == ["a", "a", "a", "a", "a😀", "a😀b", "a😀b"]


def test_a_character_that_the_limit_cuts_short_is_one_replacement_mark(byte_engine):
    assert say(byte_engine, "a😀", max_new_tokens=3) == (["a", "a", "a\ufffd"], {"type": "length", "length": 3})


def test_no_part_of_a_stop_string_is_sent(byte_engine):
    texts, finish = say(byte_engine, "a ENx END b", stop=["END", "never"])
    assert texts == ["a", "a ", "a ", "a ", "a ENx", "a ENx ", "a ENx ", "a ENx ", "a ENx "]
    assert finish == {"type": "stop", "matched": "END"}
    assert say(byte_engine, "a END b", stop="END", no_stop_trim=True)[0][-1] == "a END"


def test_half_a_stop_string_at_the_end_is_sent(byte_engine):
    assert say(byte_engine, "aEN", stop="END")[0] == ["a", "a", "a", "aEN"]


class Pieces(list):
    """A vocabulary with no special tokens."""

    def piece(self, token, is_first=False):
        return self[token]

    def is_special(self, token):
        return False


@pytest.mark.parametrize("seed", range(5))
def test_the_text_does_not_depend_on_how_its_bytes_are_cut_into_tokens(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices("ab😀é", k=12))
        stops = ["".join(rng.choices("ab😀é", k=rng.randint(2, 4))) for _ in range(rng.randint(0, 3))]
        data = text.encode()
        cuts = [0, *sorted(rng.sample(range(len(data)), rng.randint(0, 10))), len(data)]
        detokenizer = Detokenizer(Pieces(data[start:end] for start, end in pairwise(cuts)), TextRules(stops))
        if not any(map(detokenizer.add, range(len(cuts) - 1))):
            detokenizer.finish()
        ends = [(end, len(stop)) for end in range(13) for stop in stops if text[:end].endswith(stop)]
        end, length = min(ends, key=lambda match: (match[0], -match[1]), default=(12, 0))
        assert detokenizer.take_text() == text[: end - length]


class PiecesWithSpecials(Pieces):
    def is_special(self, token):
        return self[token].startswith(b"<")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("s", "ab"), ("a<s>b", ""), ("ab", ""), ("<s>", "a"), ("s>b", None), ("a<", None), (">", None)],
)
def test_a_stop_string_covers_a_skipped_token_whole_or_leaves_it_out(stop, text):
    detokenizer = Detokenizer(PiecesWithSpecials([b"a", b"<s>", b"b", b"s"]), TextRules([stop]))
    assert any(map(detokenizer.add, range(4))) == (text is not None)
    detokenizer.finish()
    assert detokenizer.take_text() == ("abs" if text is None else text)


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN], ids=["in both configs", "only in the generation config"])
def test_every_eos_id_stops_and_ignore_eos_ignores_it(eos, byte_engine):
    forced = {"logit_bias": {eos: 1000}, "max_new_tokens": 4}
    stopped = byte_engine.generate("x", forced)
    assert (stopped["text"], stopped["output_ids"]) == ("", [eos])
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": eos}
    assert byte_engine.generate("x", forced | {"ignore_eos": True})["output_ids"] == [eos] * 4
    assert byte_engine.generate("x", forced | {"min_new_tokens": 2})["output_ids"].index(eos) == 2


def test_a_stop_id_ends_the_text_and_is_left_out_of_it(byte_engine):
    assert say(byte_engine, "abc", stop_token_ids=[ord("b")]) == (["a", "a"], {"type": "stop", "matched": ord("b")})


def test_special_tokens_are_shown_only_on_request(byte_engine):
    forced = {"logit_bias": {str(BOS): 1000}, "max_new_tokens": 2}
    assert byte_engine.generate("x", forced)["text"] == ""
    assert byte_engine.generate("x", forced | {"skip_special_tokens": False})["text"] == "<s><s>"


def test_a_chat_and_a_raw_prompt_each_get_one_bos(byte_folder):
    tokenizer = Tokenizer(byte_folder)
    assert tokenizer.encode_chat(CHAT) == [BOS, *b"user: Hi", END_OF_TURN, *b"assistant: "]
    assert tokenizer.encode("Hi") == [BOS, *b"Hi"]


def test_a_raw_prompt_gets_no_bos_on_request(byte_engine):
    results = byte_engine.generate(["Hi"] * 2, {"max_new_tokens": 0}, add_special_tokens=[True, False])
    assert [result["meta_info"]["prompt_tokens"] for result in results] == [3, 2]


def test_an_empty_stop_string_is_none(byte_engine):
    assert say(byte_engine, "ab", stop="")[0][-1] == say(byte_engine, "abc", stop=["", "c"])[0][-1] == "ab"


def test_a_chat_takes_the_given_template_or_else_the_one_for_its_tools(byte_folder, tmp_path):
    shutil.copy(byte_folder / "tokenizer.json", tmp_path)
    templates = [{"name": "default", "template": "{{ 'd' }}"}, {"name": "tool_use", "template": "{{ 't' }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    encode = Tokenizer(tmp_path).encode_chat
    assert bytes([*encode(CHAT), *encode(CHAT, tools=[{}]), *encode(CHAT, tools=[{}], template="g")]) == b"dtg"
    with pytest.raises(ValueError, match="refuses these messages: no"):
        encode(CHAT, template="{{ raise_exception('no') }}")


def test_a_folder_without_a_tokenizer_serves_ids_and_says_why_not_text(tiny):
    with seamline.Engine(tiny("llama"), max_total_tokens=64) as engine:
        engine.warm_up()
        assert len(engine.generate(input_ids=[10, 11], sampling_params={"max_new_tokens": 1})["output_ids"]) == 1
        with pytest.raises(ValueError, match="Text prompts need a tokenizer"):
            engine.generate("Hi")
        with pytest.raises(ValueError, match="Grammars need a tokenizer"):
            engine.generate(None, {"regex": "a"}, [10])


def test_tokenizer_path_gives_the_tokenizer_and_the_chat_template(tiny, byte_folder):
    with seamline.Engine(tiny("llama"), tokenizer_path=byte_folder, max_total_tokens=64) as engine:
        assert engine.info.tokenizer_path == str(byte_folder)
        assert engine.render_chat(CHAT, None, {}) == "<s>user: Hi<end>assistant: "
        by_text = engine.generate("Hi", {"temperature": 0, "max_new_tokens": 2}, add_special_tokens=False)
        assert by_text == engine.generate(None, {"temperature": 0, "max_new_tokens": 2}, [*b"Hi"])


@pytest.mark.real
@pytest.mark.parametrize("model", [SMOLLM2, GRANITE])
def test_ids_and_texts_are_those_of_transformers(model):
    from transformers import AutoTokenizer

    folder = locate(model, weights=True)
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in ("Hello, world", "  naïve 😀\r\n\t日本語", "it's <|endoftext|> <|end_of_text|>", "x = 12345.678"):
        ids, chat = ours.encode(text), [{"role": "user", "content": text}]
        assert ids == theirs.encode(text)
        assert b"".join(map(ours.piece, ids)).decode() == text
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
