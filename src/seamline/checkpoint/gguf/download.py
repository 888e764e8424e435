"""A GGUF model from the hub, whole or only its header.

A header is fetched by ranges, and kept in the hub's cache as a file that can be planned like the model itself.
"""

from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from seamline.checkpoint.contents import has_safetensors
from seamline.checkpoint.files import is_plain_path
from seamline.checkpoint.gguf.file_names import HEADER_SUFFIX, choose, matching, models_among, part_names
from seamline.checkpoint.gguf.header import parse_header
from seamline.checkpoint.hub_client import (
    Progress,
    Repository,
    Snapshot,
    cached_snapshot,
    check_reachable,
    download_latest,
    download_missing,
    read_range,
)
from seamline.errors import CheckpointError


def fetch_gguf(
    repo: Repository,
    weights: bool,
    progress: Progress | None = None,
    before_weights: Callable[[Path], object] = lambda header: None,
) -> Path:
    """The model's first file. Without `weights` that may be only its header."""
    cached = cached_snapshot(repo)
    found = _find_cached(cached, weights) if cached else None
    if found:
        return found

    check_reachable(repo)
    snapshot = download_latest(repo, ())
    sizes = snapshot.file_sizes() or {}
    parts = part_names(choose(repo.id, sizes, repo.tag))
    for part in parts:
        if part not in sizes:
            raise CheckpointError(f"{repo.id} lacks {part}, a part of the split set. Use another copy of the model.")
        _fetch_header(snapshot, part, sizes[part])
    header = _header_path(snapshot, parts[0])
    if not weights:
        return header
    before_weights(header)
    download_missing(snapshot, parts, progress)
    return snapshot.folder / parts[0]


def has_cached_gguf(snapshot: Snapshot) -> bool:
    """Whether the cache tells that the repository has GGUF models, and no other."""
    names = _known_names(snapshot)
    return not has_safetensors(names) and bool(models_among(names))


def _find_cached(snapshot: Snapshot, weights: bool) -> Path | None:
    names, repo = _known_names(snapshot), snapshot.repo
    if not matching(models_among(names), repo.tag):  # the hub may have it by now
        return None
    parts = part_names(choose(repo.id, names, repo.tag))
    if all(map(snapshot.has, parts)):
        return snapshot.folder / parts[0]
    if not weights and all(_header_path(snapshot, part).is_file() for part in parts):
        return _header_path(snapshot, parts[0])
    return None


def _known_names(snapshot: Snapshot) -> list[str]:
    """All files of the commit, or only those that are cached if another program saved no list of them."""
    sizes = snapshot.file_sizes()
    if sizes is not None:
        return list(sizes)
    return [str(path.relative_to(snapshot.folder)) for path in snapshot.folder.rglob("*")]


def _header_path(snapshot: Snapshot, name: str) -> Path:
    """Beside the snapshots, so that deleting the repository from the cache deletes it too."""
    if not is_plain_path(name) or name.startswith("/") or ".." in name.split("/"):
        raise CheckpointError(f"{snapshot.repo.id} lists {name!r}, which is no path inside it. Use another copy.")
    return snapshot.folder.parent.parent / "headers" / snapshot.commit / f"{name}{HEADER_SUFFIX}"


def _fetch_header(snapshot: Snapshot, name: str, file_bytes: int) -> None:
    path = _header_path(snapshot, name)
    if path.is_file():
        return
    fetched = bytearray()

    def read(offset: int, size: int) -> bytes:
        data = read_range(snapshot, name, offset, size)
        fetched.extend(data)  # the parser reads in order
        return data

    header = parse_header(f"{name} of {snapshot.repo.id}", read, file_bytes)
    try:
        snapshot.folder.mkdir(parents=True, exist_ok=True)  # the client knows a cached commit by this folder
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{uuid4().hex}")  # several hosts may share the cache
        partial.write_bytes(fetched[: header.size_bytes])
        partial.replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot save {path}: {error.strerror}. Give another --download-dir.") from None
