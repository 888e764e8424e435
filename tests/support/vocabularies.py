"""Small tokenizers of each kind that checkpoints publish, trained on one text by their own libraries."""

import base64
import functools
import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SIZE = 600  # before the added tokens
SPECIAL = ("<s>", "</s>", "<end>")
ORDINARY = ("čaj", "<think>", "  ")  # added, and not special. The letters of "čaj" also stand for bytes
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
TEXTS = (
    "Hello, world",
    "the License, and you're not HTTPServer's; I'LL pay 1234567.89",
    " one leading space",
    "  two\r\n\n\tlines   and a tail ",
    "naïve cafe\u0301 😀 日本語のLicense文章 中文mixed汉字",
    "<s>a<end> b</s>",
    "a čaj<think>čaj",
)
BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_CORPUS = [*filter(None, map(str.strip, (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()))]
_CORPUS += ["HTTPServer's you're 1234567 naïve 日本語のLicense文章 中文mixed汉字 and a tail\n\n"] * 40


@functools.cache
def byte_level_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Tokens span words, so that the ids show how a text was split.
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, max_token_length=9, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, "<|endoftext|>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ORDINARY])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", SIZE)])
    return tokenizer.to_str()


def write_byte_level(folder, **settings):
    (folder / "tokenizer.json").write_text(byte_level_json(), "utf-8")
    return write_settings(folder, settings)


@functools.cache
def _sentencepiece_model():
    """With Llama 2's options."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_sentencepiece(folder, **settings):
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    added = {1: "<s>", 2: "</s>", SIZE: "<end>", SIZE + 1: "čaj", SIZE + 2: "<think>"}
    defaults = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": described(added)}
    return write_settings(folder, defaults | settings)


def write_tiktoken(folder, **settings):
    """As Kimi's folder is, but for the code that it points to. Gives the ranks, and the ids of the added tokens."""
    vocabulary = json.loads(byte_level_json())["model"]["vocab"]
    ranks = {bytes(map(BYTE_OF.get, token)): rank for token, rank in vocabulary.items()}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {SIZE + 2 * place: token for place, token in enumerate([*SPECIAL, "čaj", "<think>"])}  # with gaps
    code = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["absent.TikTokenTokenizer", None]}}
    write_settings(folder, code | {"added_tokens_decoder": described(added)} | settings)
    return ranks, {token: token_id for token_id, token in added.items()}


def described(added):
    """As `added_tokens_decoder` has them."""
    return {
        str(token_id): AddedToken(token, special=token not in ORDINARY, normalized=False).__getstate__()
        for token_id, token in added.items()
    }


def write_settings(folder, settings):
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return folder
