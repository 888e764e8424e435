"""Text and chats to token ids, and each id to its bytes."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from seamline import values
from seamline.checkpoint.contents import PROCESSOR_TEMPLATE, TEMPLATES, VOCABULARIES
from seamline.checkpoint.files import read_text
from seamline.engine.requests.byte_level import BYTE_OF
from seamline.engine.requests.template_renderer import TemplateRenderer
from seamline.engine.requests.tokenizer_files import SETTINGS, load_tokenizer, optional_json
from seamline.errors import InputError

logger = logging.getLogger("seamline")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """A folder with no usable tokenizer still gets one: it gives no text for any id, and `require` says why."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings: dict[str, Any] = {}
        self._named_tokens: dict[str, str] = {}
        self._backend: tokenizers.Tokenizer | None = None
        self._lack = f"{folder} has none"
        self._added: dict[int, tokenizers.AddedToken] = {}
        self._special: set[int] = set()
        self._pieces: dict[int, bytes] = {}
        self._renderer = TemplateRenderer()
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

    @property
    def eos_ids(self) -> frozenset[int]:
        """Its `eos_token`, if it has one. Some models name the token that ends a turn nowhere else."""
        name = self._named_tokens.get("eos_token")
        token = self._backend.token_to_id(name) if self._backend and name else None
        return frozenset(() if token is None else [token])

    def require(self, what: str) -> tokenizers.Tokenizer:
        if self._backend is None:
            raise InputError(
                f"{what} need a tokenizer, but {self._lack}. Add the model's tokenizer files, or use token ids."
            )
        return self._backend

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt gets the special tokens, such as BOS, that the tokenizer adds to any text."""
        backend = self.require("Text prompts")
        with _refusing("The tokenizer cannot encode the prompt: "):
            # Unlike `encode`, this lets go of the interpreter's lock, so a long prompt holds up no step.
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Where in `text` each token of `encode` starts. One that the tokenizer added stands where the last ended."""
        (encoding,) = self.require("Text prompts").encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, last_end = [], 0
        for (start, end), sequence in zip(encoding.offsets, encoding.sequence_ids, strict=True):
            offsets.append(last_end if sequence is None else start)
            last_end = max(last_end, end)
        return offsets

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, template: str | None = None, **variables: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn. The template writes its own BOS, so the tokenizer adds none."""
        return self.encode(self.render_chat(messages, template, variables), add_special_tokens=False)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], template: str | None, variables: Mapping[str, Any]
    ) -> str:
        """That prompt as text. Without a `template`, it takes the model's own."""
        self.require("Chats")
        with_parts = any(isinstance(message.get("content"), list) for message in messages)
        template = template or self.chat_template(with_tools=variables.get("tools") is not None, with_parts=with_parts)
        if self._settings.get("sanitize_control_tokens"):
            self._refuse_control_tokens(json.dumps([messages, variables], ensure_ascii=False), template)
        variables = {"add_generation_prompt": True, **self._named_tokens, **variables}
        return values.unicode_text("The chat", self._renderer.render(messages, template, variables))

    def chat_template(self, *, with_tools: bool = False, with_parts: bool = False) -> str:
        """A model may keep other templates: for chats with tools, and its processor's for messages with images."""
        names = ["processor"] * with_parts + ["tool_use"] * with_tools + ["default", "processor"]
        template = next(filter(None, map(self._chat_templates.get, names)), None)
        if not isinstance(template, str):
            raise InputError(f"{self._folder} has no chat template. Give a raw prompt, or use an instruct model.")
        return template

    def close(self) -> None:
        """End the processes that render chat templates."""
        self._renderer.close()

    def is_special(self, token: int) -> bool:
        return token in self._special

    def piece(self, token: int, *, is_first: bool = False) -> bytes:
        """The token's own bytes, which may be only part of a character.

        SentencePiece puts a space before a text's first word. If the token `is_first`, that space is left out.
        """
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token)
        if not (is_first and self._backend and piece.startswith(b" ")):
            return piece
        alone = self._backend.decode([token], skip_special_tokens=False)
        kept_spaces = len(alone) - len(alone.lstrip(" "))
        return b" " * kept_spaces + piece.lstrip(b" ")

    def _load(self) -> None:
        self._settings = optional_json(self._folder / SETTINGS)
        loaded = load_tokenizer(self._folder, self._settings)
        self._added = loaded.backend.get_added_tokens_decoder()
        self._special = {token for token, added in self._added.items() if added.special}
        self._backend, self._named_tokens = loaded.backend, loaded.named_tokens

    def _spell(self, token: int) -> bytes:
        if self._backend is None or (spelling := self._backend.id_to_token(token)) is None:
            return b""  # models pad their vocabularies beyond the tokenizer's
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # An added token is plain text, unless it repeats an entry of the vocabulary, which has its own alphabet.
        added = self._added.get(token)
        if added and (added.special or self._backend.model.token_to_id(added.content) != token):
            return str(added.content).encode()
        if "ByteLevel" in self._decoders and all(letter in BYTE_OF for letter in spelling):
            return bytes(BYTE_OF[letter] for letter in spelling)
        if self._backend.decoder is None:
            return f" {spelling}".encode()
        # Decoders strip the space before a text's first word, so the token must not come first.
        return str(self._backend.decoder.decode(["a", spelling])).removeprefix("a").encode()

    def _refuse_control_tokens(self, said: str, template: str) -> None:
        """This tokenizer's makers want a control token in a message never to act as one."""
        controls = self._settings.get("chat_control_tokens") or template
        for added in self._added.values():
            is_control = added.special or (added.content in controls and not added.content.isspace())
            if is_control and added.content in said:
                raise InputError(
                    f"The chat spells out the control token {added.content}, which the tokenizer's "
                    "sanitize_control_tokens forbids. Leave it out."
                )

    @cached_property
    def _decoders(self) -> set[str]:
        decoder = self.require("Texts").decoder
        description = json.loads(decoder.__getstate__()) if decoder else {}
        return {step.get("type") for step in description.get("decoders", [description])}

    @cached_property
    def _chat_templates(self) -> dict[str, object]:
        """By name. Files win over the settings, which hold either one template or a list of named ones."""
        found = {name: self._folder / file for name, file in TEMPLATES.items() if (self._folder / file).exists()}
        if found:
            return {name: read_text(path) for name, path in found.items()}
        configured = self._settings.get("chat_template")
        entries = configured if isinstance(configured, list) else [{"name": "default", "template": configured}]
        named = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
        return named | {"processor": optional_json(self._folder / PROCESSOR_TEMPLATE).get("chat_template")}


@contextmanager
def _refusing(opening: str = "") -> Iterator[None]:
    """transformers raises nearly any kind, and a panic in tokenizers' Rust is not even an Exception."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{opening}{error}") from None
