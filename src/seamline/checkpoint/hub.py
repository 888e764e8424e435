"""Models, tokenizers and adapters from the Hugging Face hub, downloaded and cached by huggingface_hub.

A branch is resolved once, and every file then comes from that commit. A commit whose weights are cached stays in use,
and the network is needed only for files that it has and the cache lacks.

huggingface_hub's client takes a noticeable time to import, so only a hub id imports it.
"""

import glob
import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamline.checkpoint import contents
from seamline.checkpoint.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, DESCRIPTION, INDEX, SINGLE
from seamline.checkpoint.index import shard_names
from seamline.errors import CheckpointError

Progress = Callable[[int, int], None]  # bytes done, bytes in all

REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None  # a branch, a tag or a commit. By default, main
    cache_dir: str | None = None  # by default, the hub's own


@dataclass(frozen=True)
class _Snapshot:
    """The folder that holds the downloaded files of one commit."""

    repo: Repository
    commit: str
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def has_weights(self) -> bool:
        if self.has(SINGLE):
            return True
        return self.has(INDEX) and all(self.has(name) for name in shard_names(self.folder))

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


def fetch_model(
    repo: Repository, weights: bool, progress: Progress | None, before_weights: Callable[[Path], object]
) -> Path:
    """The folder of a model, with its description or, with `weights`, all that is needed to run it."""
    cached = _cached_snapshot(repo)
    if cached and cached.has(CONFIG):
        if not weights:
            return _complete(cached, DESCRIPTION)
        if cached.has_weights():
            return _complete(cached, (*DESCRIPTION, *contents.COMPANIONS), progress)

    names = _list_top_level(repo)
    contents.require_config(repo.id, names)
    if not weights:
        return _download_latest(repo, DESCRIPTION).folder

    is_sharded = contents.entry_file(repo.id, names) == INDEX
    snapshot = _download_latest(repo, (*DESCRIPTION, INDEX) if is_sharded else DESCRIPTION)
    before_weights(snapshot.folder)

    shards = shard_names(snapshot.folder) if is_sharded else [SINGLE]
    sizes = snapshot.file_sizes()
    for shard in shards:
        if sizes and shard not in sizes:
            raise CheckpointError(f"{repo.id} lacks {shard}, which its index names. Use another copy of the model.")
    _download_missing(snapshot, (*contents.COMPANIONS, *shards), progress)
    return snapshot.folder


def fetch_tokenizer(repo: Repository) -> Path:
    """The folder of a tokenizer and its chat templates."""
    cached = _cached_snapshot(repo)
    if cached and any(cached.has(name) for name in contents.VOCABULARIES):
        return _complete(cached, contents.TOKENIZER_SOURCES)
    contents.require_tokenizer(repo.id, _list_top_level(repo))
    return _download_latest(repo, contents.TOKENIZER_SOURCES).folder


def fetch_adapter(repo: Repository) -> Path:
    """The folder of a PEFT adapter."""
    cached = _cached_snapshot(repo)
    if cached and cached.has(ADAPTER_CONFIG) and cached.has(ADAPTER_WEIGHTS):
        return cached.folder
    contents.require_adapter(_list_top_level(repo))
    return _download_latest(repo, (ADAPTER_CONFIG, ADAPTER_WEIGHTS)).folder


def _cached_snapshot(repo: Repository) -> _Snapshot | None:
    """The commit that the revision named when it was last downloaded. This needs no network."""
    from huggingface_hub import errors, resolve_revision, snapshot_download

    offline: dict[str, Any] = {"cache_dir": repo.cache_dir, "local_files_only": True}
    with _explain_failures(repo):
        try:
            commit = resolve_revision(repo.id, revision=repo.revision, **offline).resolved
            folder = snapshot_download(repo.id, revision=commit, allow_patterns=[], **offline)
        except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
            return None
    return _Snapshot(repo, commit, Path(folder))


def _complete(snapshot: _Snapshot, names: Collection[str], progress: Progress | None = None) -> Path:
    """Fetch the `names` that a cached snapshot lacks. Without the hub, go on unless that would change answers."""
    if not snapshot.missing(names):
        return snapshot.folder
    try:
        _check_reachable(snapshot.repo)
        _download_missing(snapshot, names, progress)
    except CheckpointError as error:
        needed = [name for name in snapshot.missing(names) if name in contents.SILENT_IF_MISSING]
        if needed and snapshot.file_sizes():
            raise CheckpointError(f"The hub cache lacks {', '.join(needed)}. {error}") from error
        if contents.GENERATION_CONFIG in needed:
            logging.getLogger("seamline").warning(
                "The hub cache has no %s for %s, and the hub cannot be asked whether there is one.",
                contents.GENERATION_CONFIG,
                snapshot.repo.id,
            )
    return snapshot.folder


def _check_reachable(repo: Repository) -> None:
    """The client's other calls retry for over 20 seconds. This one tells at once that the hub is out of reach."""
    from huggingface_hub import HfApi, constants

    with _explain_failures(repo):
        HfApi().model_info(repo.id, revision=repo.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _list_top_level(repo: Repository) -> list[str]:
    from huggingface_hub import HfApi

    _check_reachable(repo)
    with _explain_failures(repo):
        return [entry.path for entry in HfApi().list_repo_tree(repo.id, revision=repo.revision)]


def _download_latest(repo: Repository, names: Collection[str]) -> _Snapshot:
    """Download from the commit that the revision names now."""
    from huggingface_hub import HfApi

    with _explain_failures(repo):
        commit = HfApi().resolve_revision(repo.id, revision=repo.revision, cache_dir=repo.cache_dir).resolved
    return _Snapshot(repo, commit, _download(repo, commit, names, on_bytes=lambda done: None))


def _download_missing(snapshot: _Snapshot, names: Collection[str], progress: Progress | None) -> None:
    sizes = snapshot.file_sizes() or {}
    total_bytes = sum(sizes.get(name, 0) for name in snapshot.missing(names))

    def on_bytes(done_bytes: int) -> None:
        if progress and total_bytes:
            progress(min(done_bytes, total_bytes), total_bytes)

    _download(snapshot.repo, snapshot.commit, names, on_bytes)
    on_bytes(total_bytes)


def _download(repo: Repository, commit: str, names: Collection[str], on_bytes: Callable[[int], None]) -> Path:
    """Download those of the `names` that the commit has and the cache lacks, several at a time."""
    from huggingface_hub import snapshot_download

    with _explain_failures(repo):
        folder = snapshot_download(
            repo.id,
            revision=commit,
            cache_dir=repo.cache_dir,
            allow_patterns=[glob.escape(name) for name in names],
            tqdm_class=_reporting_tqdm(on_bytes),
        )
    return Path(folder)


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
