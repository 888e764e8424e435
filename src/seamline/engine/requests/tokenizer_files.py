"""Builds the tokenizer that a checkpoint's files describe: the one that transformers' AutoTokenizer would build.

Importing AutoTokenizer takes seconds, and brings PyTorch into the front process. So the common case, a `tokenizer.json`
with a well-known class and no setting that changes it, is built here in a tenth of a second. Anything else goes to
transformers. The tests hold the two to each other for every family. No code from a checkpoint ever runs.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from seamline.checkpoint.contents import CONFIG, PROCESSOR_TEMPLATE, TEMPLATES, TOKENIZER_FILES
from seamline.checkpoint.files import read_json, read_text
from seamline.engine.requests.byte_level import read_tiktoken, split_bytes
from seamline.errors import CheckpointError

Json = dict[str, Any]

SETTINGS, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
# The keys of config.json by which transformers picks a tokenizer.
_NAMING_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
# Settings that the quick path follows, or that change no id. transformers ignores the first two beside tokenizer.json.
_UNDERSTOOD = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens", "tokenizer_class"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "chat_template"),
    *("backend", "clean_up_tokenization_spaces", "errors", "is_local", "local_files_only", "model_input_names"),
    *("model_max_length", "padding_side", "processor_class", "sp_model_kwargs", "spaces_between_special_tokens"),
    *("truncation_side", "use_default_system_prompt", "vocab_size"),
}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
}


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # `bos_token`, `eos_token` and their like


def load_tokenizer(folder: Path, settings: Json) -> LoadedTokenizer:
    """`settings` is what tokenizer_config.json holds."""
    if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
        # transformers would split the text by another model's pattern, since Kimi's is in the checkpoint's code.
        named = _named_tokens(optional_json(folder / SPECIAL_TOKENS) | settings)
        backend = read_tiktoken(folder / "tiktoken.model", settings.get("added_tokens_decoder") or {}, named.values())
        loaded = LoadedTokenizer(backend, named)
    else:
        loaded = load_quickly(folder, settings) or _load_with_transformers(folder)
    loaded.backend.no_truncation()  # a file may carry these from its training
    loaded.backend.no_padding()
    loaded.backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    _keep_spaces_in_offsets(loaded.backend.post_processor)
    return loaded


def load_quickly(folder: Path, settings: Json) -> LoadedTokenizer | None:
    """None unless this is certain to be what transformers would build."""
    file = folder / "tokenizer.json"
    if not file.exists() or any(key not in _UNDERSTOOD and not key.endswith("_token") for key in settings):
        return None
    text, config = read_text(file), optional_json(folder / CONFIG)
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class")
    class_name = _class_name(config.get("model_type"), stated, byte_level='"ByteLevel"' in text)
    if class_name is None:
        return None

    backend = tokenizers.Tokenizer.from_str(text)
    if "added_tokens_decoder" not in settings:  # the older files count only without it
        settings = settings | optional_json(folder / SPECIAL_TOKENS)
        listed = optional_json(folder / "added_tokens.json")
        if any(listed[token] not in backend.get_added_tokens_decoder() for token in listed):
            return None
    named = _named_tokens(_DEFAULT_TOKENS.get(class_name, {}) | settings)
    if not _has_configured_tokens(backend, settings, named):
        return None
    if class_name != "TokenizersBackend":
        if not _is_plain_bpe(backend.model):
            return None
        _impose_class(backend, class_name, bool(settings.get("add_prefix_space")))
    return LoadedTokenizer(backend, named)


def optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _keep_spaces_in_offsets(post_processor: Any) -> None:
    """A token's offset is that of its first character, even where that is a space."""
    steps: Any = post_processor if isinstance(post_processor, processors.Sequence) else [post_processor]
    for step in steps:
        if hasattr(step, "trim_offsets"):
            step.trim_offsets = False


def _class_name(model_type: object, stated: object, *, byte_level: bool) -> str | None:
    """The class that AutoTokenizer picks, where that is one of three. TokenizersBackend takes the file as it is."""
    match model_type, stated and str(stated).removesuffix("Fast"):
        case "qwen2", _:
            return "Qwen2Tokenizer"
        case str(), _ if str(model_type).startswith("qwen3_5"):
            return None
        case ("granitemoe" | "mistral" | "mixtral", _) | ("llama" | None, None):
            return "TokenizersBackend"
        case _, "PreTrainedTokenizer" | "TokenizersBackend":
            return "TokenizersBackend"
        case _, "LlamaTokenizer" if byte_level:
            return "TokenizersBackend"
        case "llama", "GPT2Tokenizer":
            return "GPT2Tokenizer"
        case "qwen2_moe" | "qwen3" | "qwen3_moe" | "qwen3_vl" | "qwen3_vl_moe", "Qwen2Tokenizer":
            return "Qwen2Tokenizer"
    return None


def _impose_class(backend: tokenizers.Tokenizer, class_name: str, add_prefix_space: bool) -> None:
    """A class keeps the file's vocabulary and post-processor, and brings its own way to split the text."""
    if class_name == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = split_bytes(_QWEN2_PATTERN, add_prefix_space=add_prefix_space)
    else:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()


def _is_plain_bpe(model: object) -> bool:
    """The classes build their BPE anew, with none of these options."""
    options = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    return isinstance(model, tokenizers.models.BPE) and not any(
        getattr(model, option) for option in (*options, "ignore_merges")
    )


def _has_configured_tokens(backend: tokenizers.Tokenizer, settings: Json, named: Mapping[str, str]) -> bool:
    """Whether transformers would have no token to add to the file's, and none to change."""
    added = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        in_file = {str(token_id): token.__getstate__() for token_id, token in added.items()}
        if settings["added_tokens_decoder"] != in_file:
            return False
    listed = [settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")]
    if not all(isinstance(tokens, list) for tokens in listed):
        return False
    wanted = [*named.values(), *(_content(token) for tokens in listed for token in tokens)]
    special = [token.content for token in added.values() if token.special]
    return set(wanted) <= set(special)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {key: _content(value) for key, value in settings.items() if key.endswith("_token")}
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _content(token: Any) -> Any:
    """A token is written as its text, or as an object with its options."""
    return token.get("content") if isinstance(token, dict) else token


def _load_with_transformers(folder: Path) -> LoadedTokenizer:
    from transformers import AutoTokenizer

    with _in_plain_utf8(folder) as copy:
        # Where mistral-common is installed, transformers would otherwise return one of its tokenizers.
        built = AutoTokenizer.from_pretrained(
            copy, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
    return LoadedTokenizer(built.backend_tokenizer, _named_tokens(built.special_tokens_map))


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """A stand-in for the folder, since transformers reads neither a BOM nor UTF-16.

    It leaves out what could only trip transformers up: the templates, the model's sizes, which it would validate, and
    the pointers to the checkpoint's code, which it would ask to run.
    """
    with tempfile.TemporaryDirectory(prefix="seamline-tokenizer-") as copy:
        for file in filter(Path.is_file, folder.iterdir()):
            if file.name == CONFIG:
                kept = {key: value for key, value in read_json(file).items() if key in _NAMING_KEYS}
                Path(copy, CONFIG).write_text(json.dumps(kept))
            elif file.name == SETTINGS:
                kept = {key: value for key, value in read_json(file).items() if key != "auto_map"}
                Path(copy, SETTINGS).write_text(json.dumps(kept))
            elif file.name in TOKENIZER_FILES and file.suffix != ".model":
                try:
                    Path(copy, file.name).write_text(read_text(file), encoding="utf-8")
                except CheckpointError:  # the tokenizer may not need this file, and transformers says so if it does
                    Path(copy, file.name).symlink_to(file.absolute())
            elif file.name not in (*TEMPLATES.values(), PROCESSOR_TEMPLATE):
                Path(copy, file.name).symlink_to(file.absolute())
        yield Path(copy)
