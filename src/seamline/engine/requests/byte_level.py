"""Byte-level BPE: its alphabet, and a reader for vocabularies in tiktoken's format."""

import base64
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from seamline.checkpoint.files import read_text
from seamline.errors import CheckpointError

# A printable Latin-1 byte is written as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + rank): byte for rank, byte in enumerate(_OTHERS)}
_LETTER_OF = {byte: letter for letter, byte in BYTE_OF.items()}

# How Moonshot's models split a text into words. A run of Han characters is a word of its own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_RESERVED_TOKENS = 256
_MAX_ADDED_TOKENS = 1 << 16


def spelled_in_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(_LETTER_OF)


def byte_level_pre_tokenizer(*patterns: str, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    """Splits a text at the matches of each pattern in turn, and spells the words in the byte alphabet."""
    words = [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated") for pattern in patterns]
    letters = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([*words, letters])


def read_tiktoken(path: Path, added: Mapping[str, Any], named: Collection[str]) -> tokenizers.Tokenizer:
    """Kimi's tokenizer. Each line of the file is a token in base64 and its rank, which is also its id.

    `added` is the `added_tokens_decoder` of its settings, which names some of the ids that follow the file's.
    """
    ranks = {}
    for line in read_text(path).splitlines():
        if line.strip():
            encoded, rank = line.split()
            spelling = base64.b64decode(encoded).decode("latin-1").translate(_LETTER_OF)
            ranks[spelling] = int(rank)
    backend = tokenizers.Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    backend.pre_tokenizer = byte_level_pre_tokenizer(_KIMI_PATTERN)
    backend.decoder = decoders.ByteLevel()

    highest_added_id = max(map(int, added), default=0)
    end = max(len(ranks) + _KIMI_RESERVED_TOKENS, highest_added_id + 1)
    if end > len(ranks) + _MAX_ADDED_TOKENS:
        raise CheckpointError(f"added_tokens_decoder has the id {end - 1}, far beyond those of {path.name}")
    tokens = []
    for token_id in range(len(ranks), end):
        entry = added.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        special = entry.get("special", True) or entry["content"] in named
        tokens.append(AddedToken(entry["content"], special=special, normalized=False))
    backend.add_tokens(tokens)
    return backend


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the two neighbours whose join has the lowest rank, however that token is cut in two."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges
