"""Where a tokenizer and its chat templates come from: a folder of files, or a GGUF's metadata."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from seamline.checkpoint.contents import PROCESSOR_TEMPLATE, TEMPLATES, VOCABULARIES
from seamline.checkpoint.files import read_text
from seamline.checkpoint.gguf.split_set import read_split_set
from seamline.checkpoint.gguf.vocabulary import Vocabulary
from seamline.checkpoint.opening import is_gguf
from seamline.engine.requests.gguf_tokenizer import load_gguf_tokenizer
from seamline.engine.requests.named_templates import NAMED_TEMPLATES
from seamline.engine.requests.tokenizer_files import TOKENIZER_CONFIG, LoadedTokenizer, load_tokenizer, optional_json


class TokenizerSource(Protocol):
    def load(self) -> LoadedTokenizer | None:
        """None if there is no vocabulary."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """As tokenizer_config.json holds them."""

    @property
    def chat_templates(self) -> Mapping[str, object]:
        """By name."""


def source_at(path: Path) -> TokenizerSource:
    return _Gguf(path) if is_gguf(path) else _Folder(path)


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self) -> LoadedTokenizer | None:
        if not any((self._folder / name).exists() for name in VOCABULARIES):
            return None
        return load_tokenizer(self._folder, self.settings)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return optional_json(self._folder / TOKENIZER_CONFIG)

    @cached_property
    def chat_templates(self) -> dict[str, object]:
        """Files win over tokenizer_config.json, which holds either one template or a list of named ones."""
        templates: dict[str, object] = {}
        for name, file in TEMPLATES.items():
            if (self._folder / file).exists():
                templates[name] = read_text(self._folder / file)
        if templates:
            return templates

        configured = self.settings.get("chat_template")
        if isinstance(configured, list):
            for entry in configured:
                if isinstance(entry, dict):
                    templates[str(entry.get("name"))] = entry.get("template")
        else:
            templates["default"] = configured
        templates["processor"] = optional_json(self._folder / PROCESSOR_TEMPLATE).get("chat_template")
        return templates


class _Gguf:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.settings: dict[str, Any] = {}
        self.chat_templates: dict[str, str] = {}

    def load(self) -> LoadedTokenizer | None:
        """The metadata is not kept, since its lists take tens of megabytes."""
        vocabulary = Vocabulary(read_split_set(self._file).metadata, str(self._file))
        if vocabulary.model is None:
            return None
        self.chat_templates = {use: NAMED_TEMPLATES.get(text, text) for use, text in vocabulary.chat_templates.items()}
        return load_gguf_tokenizer(vocabulary)
