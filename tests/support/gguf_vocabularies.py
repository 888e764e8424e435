"""Tokenizers as the metadata of a GGUF, laid out as llama.cpp's converter does it, and awkward texts for them."""

import functools
import json
import random

import gguf
import sentencepiece
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.vocabularies import TEMPLATE

WORDS = (
    *("the", "License", "Hello", "HTTPServer", "camelCase", "iOS", "I", "a", "x", "don", "WE", "snake_case"),
    *("'s", "'S", "'t", "'re", "'RE", "'Ve", "'m", "'ll", "'lL", "'d", "'x", "'", "\u2019s", "'\u017f"),
    *("0", "7", "42", "123", "1234", "1234567", "3.14", "1,000", "²", "½", "٣٤٥٦", "\uff11\uff12", "Ⅷ"),
    *(" ", " ", " ", " ", "  ", "   ", " " * 17, " " * 40, "\t", "\t\t", "\n", "\n", "\n\n", "\n" * 35, "\r\n", "\r"),
    *("\u00a0", "\u3000", "\u2003", "\u2028", "\x85", "\x0b", "\x0c", "\x1c", "\x04", "\x00", "\x7f"),
    *("\u200b", "\u200c", "\u200d", "\ufeff", "\ufffd", "\ue000", "▁", "Ġ", "ü"),
    *(".", ",", "!?", "...", "/", "//", "://", "(", ")", "[]", "{", "-", "_", "$", "+=", "~", "`", "|", "\\", "<", ">"),
    *("。", "\uff0c", "\uff01", "…", "“", "—", "।", "€", "©", "→", "😀", "👩\u200d🚀", "🇫🇷", "❤\ufe0f"),
    *("naïve", "cafe\u0301", "\u0301", "École", "ÉTÉ", "straßeÜber", "ǅ", "İ", "ʰ", "ПриветМир", "Ελλάδα", "ქართული"),
    *("中文", "汉字", "々", "𠀀", "日本語の", "カタカナ", "한국어", "हिन्दी", "தமிழ்", "ไทยที่", "العَرَبِيَّة", "עברית"),
    "\U0001d400\U0001d41b",
)


def awkward_texts(count, seed=0, also=()):
    """Random runs of `WORDS` and of the tokens in `also`."""
    rng = random.Random(seed)
    words = [*WORDS, *also]
    return ["".join(rng.choices(words, k=rng.randint(1, 24))) for _ in range(count)]


@functools.cache
def spanning_vocabulary(texts, byte_level=True):
    """A tokenizer.json whose tokens span words, so that the ids show nearly every cut. A real one hides most."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:  # llama.cpp cannot hold a token with a NUL
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(" ", "▁"), normalizers.Replace("\0", "")])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(vocab_size=1000 + 10 * texts, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*awkward_texts(texts), *WORDS], trainer)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer.to_str()


def byte_level_metadata(description, pre, *, padding=0):
    """`description` is the text of a tokenizer.json."""
    described = json.loads(description)
    entries = {token_id: (token, TokenType.NORMAL) for token, token_id in described["model"]["vocab"].items()}
    for added in described["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    padded = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(len(entries) + padding)]
    tokens = [token for token, _ in padded]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for _, kind in padded],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokens.index("<s>"),
        "tokenizer.ggml.eos_token_id": tokens.index("</s>"),
        "tokenizer.chat_template": TEMPLATE,
    }


def sentencepiece_metadata(model_file):
    model = sentencepiece.SentencePieceProcessor(str(model_file))
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    ids = range(len(model))
    types = [next((kind for kind, applies in tests.items() if applies(i)), TokenType.NORMAL) for i in ids]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": [model.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [model.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.chat_template": TEMPLATE,
    }


def write_vocabulary(path, metadata):
    """A GGUF without tensors, like those that the converter writes under --vocab-only. None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
