"""A GGUF's tokenizer against llama.cpp's own: ids, each token's bytes, and which tokens are hidden or end a completion.

`make sweep-gguf-tokenizers` builds llama.cpp and fetches the vocabularies that it is tested with.
"""

import functools
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from gguf import TokenType

from benchmarks.llama_cpp_files import STORE, gguf_file
from seamline.checkpoint.gguf.split_set import read_split_set
from seamline.checkpoint.locate import locate
from seamline.engine.requests.gguf_splits import SPLITS
from seamline.engine.requests.named_templates import NAMED_TEMPLATES
from seamline.engine.requests.tokenizer import Tokenizer
from tests.support.families import GRANITE, SMOLLM2
from tests.support.gguf_vocabularies import awkward_texts, byte_level_metadata, spanning_vocabulary, write_vocabulary

pytestmark = pytest.mark.sweep

PEERS = Path(__file__).parents[2] / ".peers"
PUBLISHED = PEERS / "llama.cpp/models"
VOCABULARIES = (
    *("baichuan", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
TEXTS = 1000


@pytest.fixture(scope="module")
def llama_cpp():
    command = [PEERS / "llama/bin/python", "-P", Path(__file__).parents[1] / "support/llama_tokenizer.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(*call):
            print(json.dumps(call), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def assert_reads_as_in_llama_cpp(path, llama_cpp, leave_out=None):
    ours = Tokenizer(path)
    added = [token.content for token in ours.require("Tests").get_added_tokens_decoder().values()]
    added = [token for token in added if not token.startswith("\uffff")]
    texts = awkward_texts(TEXTS // 2) + awkward_texts(TEXTS // 2, 1, [*added[:10], *added[-10:], "[PAD1]", "</s>"])
    texts = [text for text in texts if not (leave_out and re.search(leave_out, text))]
    runs = [f"a{space * length}b" for space in " \n\t" for length in range(70)]
    texts = ["Hello", "", Path(__file__).read_text(), *runs, *texts]
    theirs = llama_cpp("describe", str(path), texts)

    encoded = [ours.encode(text, add_special_tokens=False) for text in texts]
    differing = [text for text, a, b in zip(texts, encoded, theirs["ids"], strict=True) if a != b]
    assert not differing, f"{len(differing)} texts, such as {min(differing, key=len)!r}"
    assert ours.encode(texts[0]) == theirs["surrounded"]
    assert sorted(ours.eos_ids) == theirs["end_ids"]
    pieces = dict(enumerate(map(bytes.fromhex, theirs["pieces"])))
    # Command R has tokens outside the byte alphabet. We write them as they are, and llama.cpp writes a complaint.
    assert not {
        token: piece for token, piece in pieces.items() if ours.piece(token) != piece and b"UNK_BYTE" not in piece
    }
    assert [token for token in pieces if ours.is_special(token)] == theirs["hidden"]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_that_llama_cpp_is_tested_with(name, llama_cpp):
    # Phi-3's special tokens swallow any whitespace after them, and in llama.cpp only that of ASCII.
    leave_out = r"[>\]]\s*[\x85\xa0\u2003\u2028\u3000]" if name == "phi-3" else None
    assert_reads_as_in_llama_cpp(PUBLISHED / f"ggml-vocab-{name}.gguf", llama_cpp, leave_out)


@pytest.mark.real
@pytest.mark.parametrize(("name", "model"), [("smollm2", SMOLLM2), ("granite", GRANITE)])
def test_a_converted_model(name, model, llama_cpp):
    assert_reads_as_in_llama_cpp(gguf_file(locate(model, weights=True), STORE / name, "BF16"), llama_cpp)


@pytest.mark.parametrize("pre", SPLITS)
def test_every_pre_tokenizer(pre, llama_cpp, tmp_path):
    metadata = byte_level_metadata(spanning_vocabulary(TEXTS // 2, SPLITS[pre].byte_level), pre, padding=3)
    if SPLITS[pre].byte_level:
        del metadata["tokenizer.ggml.merges"][-1000:]  # only `ignore_merges` reaches their tokens now
    else:
        metadata["tokenizer.ggml.tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
        metadata["tokenizer.ggml.token_type"] += [int(TokenType.BYTE)] * 256
        if pre == "domyn-small":
            metadata["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    assert_reads_as_in_llama_cpp(write_vocabulary(tmp_path / "vocabulary.gguf", metadata), llama_cpp)


@pytest.mark.parametrize("pre", {split: pre for pre, split in SPLITS.items() if split.byte_level}.values())
def test_every_way_to_split_on_a_real_vocabulary(pre, llama_cpp, tmp_path):
    metadata = gpt2_metadata() | {"tokenizer.ggml.pre": pre}
    assert_reads_as_in_llama_cpp(write_vocabulary(tmp_path / "vocabulary.gguf", metadata), llama_cpp)


def test_every_named_template(llama_cpp):
    rng, ours = random.Random(0), Tokenizer(PUBLISHED / "ggml-vocab-gpt-2.gguf")
    texts = ["", " \t\n\r\v\fa\f\v\r\n\t ", "\xa0a\x1c"] * 20 + [text for text in awkward_texts(60) if "\0" not in text]
    for name, template in NAMED_TEMPLATES.items():
        for _ in range(200):
            roles = rng.choices(["system", "user", "assistant"], k=rng.randint(1, 6))
            chat, prompts = [{"role": role, "content": rng.choice(texts)} for role in roles], rng.random() < 0.5
            rendered = ours.render_chat(chat, template, {"add_generation_prompt": prompts})
            assert rendered == llama_cpp("render", name, chat, prompts), name
    ours.close()


@functools.cache
def gpt2_metadata():
    metadata = read_split_set(PUBLISHED / "ggml-vocab-gpt-2.gguf").metadata
    return {key: metadata[key] for key in metadata if key.startswith("tokenizer.")}
