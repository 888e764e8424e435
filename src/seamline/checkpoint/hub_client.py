"""Lists, downloads and caches a repository's files with huggingface_hub, and explains its failures.

huggingface_hub's client takes a noticeable time to import, so only a hub id imports it.
"""

import glob
import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from seamline.errors import CheckpointError

Progress = Callable[[int, int], None]  # bytes done, bytes in all

REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
TAGGED_ID = re.compile(rf"(?P<id>{REPO_ID.pattern})(:(?P<tag>[^\s:]{{1,255}}))?", re.ASCII)  # as in owner/repo:Q4_K_M


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None  # a branch, a tag or a commit. By default, main
    cache_dir: str | None = None  # by default, the hub's own
    tag: str | None = None  # which of its GGUF models is meant

    @classmethod
    def named(cls, name: str, revision: str | None, cache_dir: str | None) -> "Repository":
        """`name` is an id, which may have a colon and a tag after it."""
        repo_id, _, tag = name.partition(":")
        return cls(repo_id, revision, cache_dir, tag or None)


@dataclass(frozen=True)
class Snapshot:
    """The folder that holds the downloaded files of one commit."""

    repo: Repository
    commit: str
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def downloaded(self) -> list[str]:
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]

    def file_sizes(self) -> dict[str, int] | None:
        """The size of each file of the commit, downloaded or not. None if the client has not cached that list."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(self.repo.id, revision=self.commit, cache_dir=self.repo.cache_dir)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path: file.size for file in files}

    def missing(self, names: Collection[str]) -> list[str]:
        """The `names` that are not downloaded, but for those that the commit is known not to have."""
        sizes = self.file_sizes()
        return [name for name in names if not self.has(name) and (sizes is None or name in sizes)]


def cached_snapshot(repo: Repository) -> Snapshot | None:
    """The commit that the revision named when it was last downloaded. This needs no network."""
    from huggingface_hub import errors, resolve_revision, snapshot_download

    offline: dict[str, Any] = {"cache_dir": repo.cache_dir, "local_files_only": True}
    with _explain_failures(repo):
        try:
            commit = resolve_revision(repo.id, revision=repo.revision, **offline).resolved
            folder = snapshot_download(repo.id, revision=commit, allow_patterns=[], **offline)
        except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
            return None
    return Snapshot(repo, commit, Path(folder))


def check_reachable(repo: Repository) -> None:
    """The client's other calls retry for over 20 seconds. This one tells at once that the hub is out of reach."""
    from huggingface_hub import HfApi, constants

    with _explain_failures(repo):
        HfApi().model_info(repo.id, revision=repo.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def list_top_level(repo: Repository) -> list[str]:
    from huggingface_hub import HfApi

    check_reachable(repo)
    with _explain_failures(repo):
        return [entry.path for entry in HfApi().list_repo_tree(repo.id, revision=repo.revision)]


def list_all_files(repo: Repository) -> list[str]:
    """In every folder."""
    from huggingface_hub import HfApi

    with _explain_failures(repo):
        return HfApi().list_repo_files(repo.id, revision=repo.revision)


def read_range(snapshot: Snapshot, name: str, offset: int, size: int) -> bytes:
    """Part of a file, which is not cached. It is shorter where the file ends."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(snapshot.repo.id, name, revision=snapshot.commit)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with _explain_failures(snapshot.repo), get_session().stream("GET", url, headers=headers, **options) as response:
        hf_raise_for_status(response)
        start = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset  # a mirror may send the whole file
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= start + size:
                break
    return bytes(data[start : start + size])


def download_latest(repo: Repository, names: Collection[str]) -> Snapshot:
    """Download from the commit that the revision names now."""
    from huggingface_hub import HfApi

    with _explain_failures(repo):
        commit = HfApi().resolve_revision(repo.id, revision=repo.revision, cache_dir=repo.cache_dir).resolved
    return Snapshot(repo, commit, _download(repo, commit, names, on_bytes=lambda done: None))


def list_latest(repo: Repository) -> Snapshot:
    """The commit that the revision names now, with its list of files. In the cache, the revision stays where it was."""
    from huggingface_hub import HfApi

    with _explain_failures(repo):
        commit = str(HfApi().model_info(repo.id, revision=repo.revision).sha)
    return Snapshot(repo, commit, _download(repo, commit, (), on_bytes=lambda done: None))


def download_missing(snapshot: Snapshot, names: Collection[str], progress: Progress | None) -> None:
    sizes = snapshot.file_sizes() or {}
    total_bytes = sum(sizes.get(name, 0) for name in snapshot.missing(names))

    def on_bytes(done_bytes: int) -> None:
        if progress and total_bytes:
            progress(min(done_bytes, total_bytes), total_bytes)

    _download(snapshot.repo, snapshot.commit, names, on_bytes)
    on_bytes(total_bytes)


def _download(repo: Repository, commit: str, names: Collection[str], on_bytes: Callable[[int], None]) -> Path:
    """Cache the commit's list of files, and download those of the `names` that it has, several at a time."""
    from huggingface_hub import snapshot_download

    logging.getLogger(snapshot_download.__module__).addFilter(_is_worth_logging)
    with _explain_failures(repo):
        folder = snapshot_download(
            repo.id,
            revision=commit,
            cache_dir=repo.cache_dir,
            allow_patterns=[glob.escape(name) for name in names],
            tqdm_class=_reporting_tqdm(on_bytes),
        )
    return Path(folder)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Asking for no file is the client's only way to cache a list of files, and it warns of that."""
    return not record.getMessage().startswith("No files matched allow_patterns=[]")


def _reporting_tqdm(on_bytes: Callable[[int], None]) -> Any:
    """A tqdm class that draws nothing. The client makes several bars; the furthest of those for bytes is reported."""
    from huggingface_hub.utils.tqdm import tqdm

    lock = threading.Lock()
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            self._counts_bytes = options.get("unit") == "B"

        def update(self, count: float | None = 1) -> None:
            nonlocal furthest
            with lock:
                self.n += int(count or 0)
                if self._counts_bytes and self.n > furthest:
                    furthest = self.n
                    on_bytes(furthest)

    return Bar


@contextmanager
def _explain_failures(repo: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's HTTP library, and so the base of its errors, changes between versions.
        raise CheckpointError(_explanation(repo, error)) from error


def _explanation(repo: Repository, error: Exception) -> str:
    from huggingface_hub import constants, errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    cache_dir = repo.cache_dir or constants.HF_HUB_CACHE
    if isinstance(error, errors.GatedRepoError):
        return f"{repo.id} is gated. Accept its terms at {constants.ENDPOINT}/{repo.id}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo.id} has no branch, tag or commit {repo.revision or 'main'}. Check the spelling."
    if repo.revision and status in (401, 403, 404):  # a mirror may not say which of the two it lacks
        return (
            f"The hub has no {repo.id} at revision {repo.revision}. "
            "Check the spelling of both, or run `hf auth login` if it is private."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{repo.id} is neither a folder here nor a model that the hub will give you. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{repo.id} at revision {repo.revision or 'main'} is not whole in {cache_dir}, and HF_HUB_OFFLINE is set. "
            "Unset it, give the --revision and --download-dir of the download, or give a folder."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {repo.id} in {cache_dir}: {error.strerror}. Give another --download-dir."

    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    cause = f"HTTP {status}" if status else first_line or type(error).__name__
    return (
        f"Cannot download {repo.id} from {constants.ENDPOINT}: {cause}. "
        "Check the connection and the free disk space and try again, or give a folder."
    )
