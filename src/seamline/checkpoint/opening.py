"""Tells which kind of checkpoint lies at a path."""

import os
from pathlib import Path

from seamline.checkpoint.files import opened
from seamline.checkpoint.folder import FolderCheckpoint
from seamline.checkpoint.gguf.checkpoint import GgufCheckpoint
from seamline.checkpoint.gguf.file_names import has_gguf_suffix
from seamline.checkpoint.gguf.header import MAGIC
from seamline.checkpoint.interface import Checkpoint


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is one that `locate` gave."""
    return GgufCheckpoint(path) if is_gguf(path) else FolderCheckpoint(path)


def is_gguf(path: Path) -> bool:
    """By its name, even if it is damaged or gone. Or by its first bytes, since some tools name a file by its hash."""
    if has_gguf_suffix(path.name):
        return not os.path.isdir(path)  # noqa: PTH112, since Path's tests raise for a name that is too long
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with opened(path) as file:
        return file.read(len(MAGIC)) == MAGIC
