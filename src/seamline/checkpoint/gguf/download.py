"""A GGUF model from the hub, whole or only its header.

A header is fetched by ranges, and kept in the hub's cache as a file that can be planned like the model itself.

The cache knows one commit of a branch, but a repository's models may have been fetched from several. So each such
commit is recorded here, and the cache's own is never moved away from files that were downloaded.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

from seamline.checkpoint.files import is_plain_path
from seamline.checkpoint.gguf.file_names import HEADER_SUFFIX, choose, models_among, part_names
from seamline.checkpoint.gguf.header import parse_header
from seamline.checkpoint.hub_client import (
    Progress,
    Repository,
    Snapshot,
    cached_snapshot,
    check_reachable,
    download_latest,
    download_missing,
    list_latest,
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
    known = _known_snapshots(repo)
    with_model = [snapshot for snapshot in known if models_among(_names_in(snapshot), repo.tag)]
    found = _find_cached(with_model, weights)
    if found:
        return found

    check_reachable(repo)
    snapshot = next(filter(_can_stay_on, with_model), None) or _latest(repo, known)
    sizes = snapshot.file_sizes() or {}
    parts = _parts_in(snapshot)
    for part in parts:
        if part not in sizes:
            raise CheckpointError(f"{repo.id} lacks {part}, a part of the split set. Use another copy of the model.")
        _fetch_header(snapshot, part, sizes[part])
    _record(snapshot)
    header = _header_path(snapshot, parts[0])
    if not weights:
        return header
    before_weights(header)
    download_missing(snapshot, parts, progress)
    return snapshot.folder / parts[0]


def _find_cached(snapshots: list[Snapshot], weights: bool) -> Path | None:
    header = None
    for snapshot in snapshots:
        parts = _parts_in(snapshot)
        if all(map(snapshot.has, parts)):
            return snapshot.folder / parts[0]
        if not weights and all(_header_path(snapshot, part).is_file() for part in parts):
            header = _header_path(snapshot, parts[0])
    return header


def _parts_in(snapshot: Snapshot) -> list[str]:
    return part_names(choose(snapshot.repo.id, _names_in(snapshot), snapshot.repo.tag))


def _names_in(snapshot: Snapshot) -> Collection[str]:
    """All files of the commit, or only those that are cached if no list of them is."""
    return snapshot.file_sizes() or snapshot.downloaded()


# Which commit.


def _known_snapshots(repo: Repository) -> list[Snapshot]:
    """The cache's own commit for the revision, and then the recorded ones."""
    cached = cached_snapshot(repo)
    if cached is None:
        return []
    if cached.file_sizes() is None:  # another program downloaded single files, and the tag may mean others
        with suppress(CheckpointError):
            check_reachable(repo)
            download_missing(cached, (), None)
    others = sorted(path.name for path in _records(cached).glob("*") if path.name != cached.commit)
    return [cached, *(Snapshot(repo, commit, cached.folder.with_name(commit)) for commit in others)]


def _can_stay_on(snapshot: Snapshot) -> bool:
    """Whether files were downloaded from a commit, and the hub still has it. Owners of large files squash commits."""
    if not snapshot.downloaded():
        return False
    try:
        check_reachable(replace(snapshot.repo, revision=snapshot.commit))
    except CheckpointError:
        return False
    return True


def _latest(repo: Repository, known: list[Snapshot]) -> Snapshot:
    if any(snapshot.downloaded() for snapshot in known):
        return list_latest(repo)
    snapshot = download_latest(repo, ())
    with _saving(snapshot.folder):
        snapshot.folder.mkdir(exist_ok=True)  # the client knows a cached commit by this folder
    return snapshot


def _record(snapshot: Snapshot) -> None:
    path = _records(snapshot) / snapshot.commit
    with _saving(path):
        path.touch()


# Seamline's own files in the cache.


def _own_folder(snapshot: Snapshot) -> Path:
    """Beside the snapshots, so that deleting the repository from the cache deletes it too."""
    return snapshot.folder.parent.parent / "headers"


def _records(snapshot: Snapshot) -> Path:
    return _own_folder(snapshot) / f"commits-of-{quote(snapshot.repo.revision or 'main', safe='')}"


def _header_path(snapshot: Snapshot, name: str) -> Path:
    if not is_plain_path(name) or name.startswith("/") or ".." in name.split("/"):
        raise CheckpointError(f"{snapshot.repo.id} lists {name!r}, which is no path inside it. Use another copy.")
    return _own_folder(snapshot) / snapshot.commit / f"{name}{HEADER_SUFFIX}"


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
    with _saving(path):
        partial = path.with_name(f"{path.name}.{uuid4().hex}")  # several hosts may share the cache
        partial.write_bytes(fetched[: header.size_bytes])
        partial.replace(path)


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot save {path}: {error.strerror}. Give another --download-dir.") from None
