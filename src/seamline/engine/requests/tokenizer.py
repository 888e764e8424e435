"""Text to token ids, and each id to its bytes.

A checkpoint's `tokenizer.json` is used as published. That takes a tenth of a second, where importing transformers'
AutoTokenizer takes seconds, and brings PyTorch into the front process. transformers is asked only to convert other
formats, to add tokens that the file lacks, and to render chat templates. No code from a checkpoint ever runs.
"""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from seamline.checkpoint.contents import CONFIG, PROCESSOR_TEMPLATE, TEMPLATES, TOKENIZER_FILES, VOCABULARIES
from seamline.checkpoint.files import read_json, read_text
from seamline.engine.requests import values
from seamline.errors import CheckpointError, InputError

logger = logging.getLogger("seamline")

# The keys of a config by which transformers picks a tokenizer.
_NAMING_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable Latin-1 byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(byte for byte in range(0x100) if byte not in _PRINTABLE)
}


class Tokenizer:
    """A folder with no usable tokenizer still gets one: it gives no text for any id, and `require` says why."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config: dict[str, Any] = {}
        self._backend: tokenizers.Tokenizer | None = None
        self._lack = f"{folder} has none"
        self._special: set[int] = set()
        self._pieces: dict[int, bytes] = {}
        if any((folder / name).exists() for name in VOCABULARIES):
            try:
                with _refusing():
                    self._load()
            except InputError as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                self._lack = f"the tokenizer in {folder} cannot be loaded ({cause})"
                logger.warning("Only input_ids can be served, since %s.", self._lack)

    @property
    def usable(self) -> bool:
        return self._backend is not None

    def require(self, what: str) -> tokenizers.Tokenizer:
        if self._backend is None:
            raise InputError(
                f"{what} need a tokenizer, but {self._lack}. Add a sound tokenizer.json, or use token ids."
            )
        return self._backend

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt gets the special tokens, such as BOS, that the tokenizer adds to any text."""
        backend = self.require("Text prompts")
        with _refusing("The tokenizer cannot encode the prompt: "):
            # Unlike `encode`, this lets go of the interpreter's lock, so a long prompt holds up no step.
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, template: str | None = None, **variables: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn. The template writes its own BOS, so the tokenizer adds none."""
        self.require("Chats")
        with_parts = any(isinstance(message.get("content"), list) for message in messages)
        template = template or self.chat_template(with_tools=variables.get("tools") is not None, with_parts=with_parts)
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        variables = {"add_generation_prompt": True} | _named_tokens(self._config) | variables
        conversation: Any = list(messages)
        with _refusing("The model's chat template refuses these messages: "):
            rendered = render_jinja_template([conversation], chat_template=template, **variables)
        return self.encode(values.text("The chat", rendered[0][0]), add_special_tokens=False)

    def chat_template(self, *, with_tools: bool = False, with_parts: bool = False) -> str:
        """A model may keep other templates: for chats with tools, and its processor's for messages with images."""
        names = ["processor"] * with_parts + ["tool_use"] * with_tools + ["default", "processor"]
        template = next(filter(None, map(self._chat_templates.get, names)), None)
        if not isinstance(template, str):
            raise InputError(f"{self._folder} has no chat template. Give a raw prompt, or use an instruct model.")
        return template

    def piece(self, token: int) -> bytes:
        """The token's own bytes as it continues a text. They may be only part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token)
        return piece

    def plain_piece(self, token: int) -> bytes:
        """As `piece`, but nothing for a special token."""
        return b"" if token in self._special else self.piece(token)

    def _load(self) -> None:
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (self._folder / name).exists():
                self._config |= read_json(self._folder / name)
        file = self._folder / "tokenizer.json"
        backend = tokenizers.Tokenizer.from_str(read_text(file)) if file.exists() else None
        if backend is None or not _has_configured_tokens(backend, self._config):
            from transformers import AutoTokenizer

            with _in_plain_utf8(self._folder) as folder:
                converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            self._config |= converted.special_tokens_map
            backend = converted.backend_tokenizer
        backend.no_truncation()  # a file may carry these from its training
        backend.no_padding()
        self._special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self._backend = backend

    def _spell(self, token: int) -> bytes:
        if self._backend is None or (spelling := self._backend.id_to_token(token)) is None:
            return b""  # models pad their vocabularies beyond the tokenizer's
        if "ByteLevel" in self._decoders and all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        if self._backend.decoder is None:
            return f" {spelling}".encode()
        # Decoders strip the space before a text's first word, so the token must not come first.
        return str(self._backend.decoder.decode(["a", spelling])).removeprefix("a").encode()

    @cached_property
    def _decoders(self) -> set[str]:
        decoder = self.require("Texts").decoder
        description = json.loads(decoder.__getstate__()) if decoder else {}
        return {step.get("type") for step in description.get("decoders", [description])}

    @cached_property
    def _chat_templates(self) -> dict[str, object]:
        """By name. Files win over the config, which holds either one template or a list of named ones."""
        found = {name: self._folder / file for name, file in TEMPLATES.items() if (self._folder / file).exists()}
        if found:
            return {name: read_text(path) for name, path in found.items()}
        configured, older = self._config.get("chat_template"), self._folder / PROCESSOR_TEMPLATE
        entries = configured if isinstance(configured, list) else [{"name": "default", "template": configured}]
        named = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
        return named | {"processor": read_json(older).get("chat_template") if older.exists() else None}


@contextmanager
def _refusing(opening: str = "") -> Iterator[None]:
    """transformers and templates raise nearly any kind, and a panic in tokenizers' Rust is not even an Exception."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{opening}{error}") from None


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """A stand-in for the folder, since transformers reads neither a BOM nor UTF-16.

    It leaves out what could only trip transformers up: the templates, and the model's sizes, which it would validate.
    """
    with tempfile.TemporaryDirectory(prefix="seamline-tokenizer-") as copy:
        for file in filter(Path.is_file, folder.iterdir()):
            if file.name == CONFIG:
                kept = {key: value for key, value in read_json(file).items() if key in _NAMING_KEYS}
                Path(copy, CONFIG).write_text(json.dumps(kept))
            elif file.name in TOKENIZER_FILES and file.suffix != ".model":
                try:
                    Path(copy, file.name).write_text(read_text(file), encoding="utf-8")
                except CheckpointError:  # the tokenizer may not need this file, and transformers says so if it does
                    Path(copy, file.name).symlink_to(file.absolute())
            elif file.name not in (*TEMPLATES.values(), PROCESSOR_TEMPLATE):
                Path(copy, file.name).symlink_to(file.absolute())
        yield Path(copy)


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like."""
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}


def _has_configured_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> bool:
    """Whether transformers would have no token to add to the file's."""
    wanted = [
        *_named_tokens(config).values(),
        *(config.get("added_tokens_decoder") or {}).values(),
        *(config.get("additional_special_tokens") or ()),
    ]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    return all((token["content"] if isinstance(token, dict) else token) in added for token in wanted)
