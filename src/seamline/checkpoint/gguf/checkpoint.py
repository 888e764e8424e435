"""A GGUF file, or a split set of them, as a checkpoint."""

import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from seamline.checkpoint.gguf.architectures.registry import Translated, translate
from seamline.checkpoint.gguf.block_weights import TYPES
from seamline.checkpoint.gguf.file_names import part_names
from seamline.checkpoint.gguf.generation import generation_config
from seamline.checkpoint.gguf.metadata import Metadata
from seamline.checkpoint.gguf.split_set import SplitSet, read_split_set
from seamline.checkpoint.gguf.vocabulary import Vocabulary
from seamline.checkpoint.header import StoredTensor
from seamline.checkpoint.interface import Checkpoint
from seamline.checkpoint.schemes.config import Scheme
from seamline.checkpoint.section import OVERRIDES
from seamline.checkpoint.stamps import Stamps
from seamline.checkpoint.weights import Weight


class GgufCheckpoint(Checkpoint):
    lists_types = True
    mismatch = "The tensors do not fit the metadata, with any overrides. Use another copy of the model."
    why_no_images = "Seamline runs only the text model of a GGUF, and reads no mmproj file"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.remedy = f"It comes from the header of {path}. Use another file, or set the key with {OVERRIDES}."
        self.generation_source = f"the header of {path}"

    @property
    def metadata(self) -> Metadata:
        return self._files.metadata

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._translated.config | {"dtype": self._dtype()}

    @cached_property
    def generation(self) -> dict[str, Any]:
        return generation_config(Vocabulary(self.metadata, str(self.path)))

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self._files.tensors

    def weights(self, scheme: Scheme | None) -> dict[str, Weight]:
        return self._translated.weights

    def stamp(self, stamps: Stamps, with_weights: bool) -> None:
        stamps.add(self.path.parent, part_names(self.path.name))

    @cached_property
    def has_integer_tensors(self) -> bool:
        return any(stored.dtype in TYPES for stored in self.tensors.values())

    @property
    def notes_on_types(self) -> list[str]:
        sizes = [f"{dtype} ({_megabytes(size_bytes)})" for dtype, size_bytes in self._bytes_by_dtype().most_common()]
        return [f"The GGUF holds {', '.join(sizes)}."]

    @property
    def notes(self) -> list[str]:
        return [*self._translated.notes, *self._notes_on_widening()]

    def _notes_on_widening(self) -> list[str]:
        widened = [each for each in self.tensors.values() if each.dtype in TYPES and TYPES[each.dtype].is_widened]
        if not widened:
            return []
        types = ", ".join(sorted({stored.dtype for stored in widened}))
        file_bytes = sum(stored.size_bytes for stored in self.tensors.values())
        added_bytes = sum(_held_bytes(stored) - stored.size_bytes for stored in widened)
        return [
            f"The tensors of type {types} are widened without loss, so the weights take about "
            f"{_megabytes(file_bytes + added_bytes)} in memory, for {_megabytes(file_bytes)} in the file."
        ]

    @cached_property
    def _files(self) -> SplitSet:
        return read_split_set(self.path)

    @cached_property
    def _translated(self) -> Translated:
        return translate(self.path, self._files)

    def _bytes_by_dtype(self) -> Counter[str]:
        bytes_by_dtype = Counter[str]()
        for stored in self.tensors.values():
            bytes_by_dtype[stored.dtype] += stored.size_bytes
        return bytes_by_dtype

    def _dtype(self) -> str:
        """Beside quantised weights it is float16, so that the KV cache is as in llama.cpp."""
        if self.has_integer_tensors:
            return "float16"
        bytes_by_dtype = self._bytes_by_dtype()
        # Norms and routers are float32 in every file.
        narrow = max(("float16", "bfloat16"), key=lambda dtype: bytes_by_dtype[dtype])
        return narrow if bytes_by_dtype[narrow] else "float32"


def _held_bytes(stored: StoredTensor) -> int:
    *outputs, inputs = stored.shape
    return TYPES[stored.dtype].format.bytes(math.prod(outputs), inputs)


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
