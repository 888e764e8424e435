"""Models from the Hugging Face hub, through its shared cache.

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

from seamline.checkpoint.contents import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMPANIONS,
    CONFIG,
    DESCRIPTION,
    GENERATION_CONFIG,
    INDEX,
    SILENT_IF_MISSING,
    SINGLE,
    entry_file,
    require_adapter,
    require_config,
)
from seamline.checkpoint.index import shard_names
from seamline.errors import CheckpointError

Progress = Callable[[int, int], None]  # bytes done, bytes in all

ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None  # a branch, a tag or a commit. By default, main
    cache_dir: str | None = None  # by default, the hub's own


def fetch(repo: Repository, weights: bool, progress: Progress | None, before_weights: Callable[[Path], object]) -> Path:
    """The cached snapshot of a model, with its description or, with `weights`, all that is needed to run it."""
    snapshot = _cached_snapshot(repo, CONFIG)
    if snapshot and (not weights or _has_weights(snapshot)):
        _complete(repo, snapshot, (*DESCRIPTION, *COMPANIONS) if weights else DESCRIPTION, progress)
        return snapshot

    names = _top_level_names(repo)
    require_config(repo.id, names)
    entry = entry_file(repo.id, names) if weights else None
    snapshot = _latest_snapshot(repo, CONFIG)
    _download(repo, snapshot, (*DESCRIPTION, INDEX) if entry == INDEX else DESCRIPTION)
    if entry is None:
        return snapshot

    before_weights(snapshot)
    shards = shard_names(snapshot) if entry == INDEX else [SINGLE]
    listed = _listing(repo, snapshot) or {}
    if absent := [name for name in shards if listed and name not in listed]:
        raise CheckpointError(f"{repo.id} lacks {absent[0]}, which its index names. Use another copy of the model.")
    _download(repo, snapshot, (*COMPANIONS, *shards), progress)
    return snapshot


def fetch_adapter(repo: Repository) -> Path:
    """The cached snapshot of a PEFT adapter."""
    snapshot = _cached_snapshot(repo, ADAPTER_CONFIG)
    if snapshot and (snapshot / ADAPTER_WEIGHTS).is_file():
        return snapshot
    require_adapter(_top_level_names(repo))
    snapshot = _latest_snapshot(repo, ADAPTER_CONFIG)
    _download(repo, snapshot, [ADAPTER_WEIGHTS])
    return snapshot


def _has_weights(snapshot: Path) -> bool:
    if (snapshot / SINGLE).is_file():
        return True
    return (snapshot / INDEX).is_file() and all((snapshot / name).is_file() for name in shard_names(snapshot))


def _complete(repo: Repository, snapshot: Path, wanted: Collection[str], progress: Progress | None) -> None:
    """Fetch the `wanted` files that a snapshot lacks. Without the hub, go on unless that would change answers."""
    missing = _missing(repo, snapshot, wanted)
    if not missing:
        return
    try:
        _reach(repo)
        _download(repo, snapshot, missing, progress)
    except CheckpointError as error:
        needed = [name for name in _missing(repo, snapshot, wanted) if name in SILENT_IF_MISSING]
        if needed and _listing(repo, snapshot):
            raise CheckpointError(f"The hub cache lacks {', '.join(needed)}. {error}") from error
        if GENERATION_CONFIG in needed:
            logging.getLogger("seamline").warning(
                "The hub cache has no %s for %s, and the hub cannot be asked whether there is one.",
                GENERATION_CONFIG,
                repo.id,
            )


def _missing(repo: Repository, snapshot: Path, wanted: Collection[str]) -> list[str]:
    """The `wanted` files that are not cached, but for those that the commit is known not to have."""
    listed = _listing(repo, snapshot)
    return [name for name in wanted if (listed is None or name in listed) and not (snapshot / name).is_file()]


def _cached_snapshot(repo: Repository, having: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _failures_explained(repo):
        file = try_to_load_from_cache(repo.id, having, cache_dir=repo.cache_dir, revision=repo.revision)
    return Path(file).parent if isinstance(file, str) else None


def _latest_snapshot(repo: Repository, having: str) -> Path:
    """Follow the branch, and fetch one file. The snapshot's name is then its commit."""
    from huggingface_hub import hf_hub_download

    with _failures_explained(repo):
        file = hf_hub_download(
            repo.id, having, revision=repo.revision, cache_dir=repo.cache_dir, tqdm_class=_bar_class(lambda _: None)
        )
    return Path(file).parent


def _listing(repo: Repository, snapshot: Path) -> dict[str, int] | None:
    """The size of each file of the commit, if a `snapshot_download` has left the list in the cache."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        files = get_cached_repo_tree(repo.id, revision=snapshot.name, cache_dir=repo.cache_dir)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return {file.path: file.size for file in files}


def _reach(repo: Repository) -> None:
    """The client's other calls retry for over 20 seconds. This one tells at once that the hub is out of reach."""
    from huggingface_hub import HfApi, constants

    with _failures_explained(repo):
        HfApi().model_info(repo.id, revision=repo.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _top_level_names(repo: Repository) -> list[str]:
    from huggingface_hub import HfApi

    _reach(repo)
    with _failures_explained(repo):
        return [entry.path for entry in HfApi().list_repo_tree(repo.id, revision=repo.revision)]


def _download(repo: Repository, snapshot: Path, names: Collection[str], progress: Progress | None = None) -> None:
    """Those of the `names` that the snapshot's commit has, several at a time."""
    from huggingface_hub import snapshot_download

    sizes = _listing(repo, snapshot) or {}
    total = sum(sizes.get(name, 0) for name in names if not (snapshot / name).is_file())

    def report(done: int) -> None:
        if progress and total:
            progress(min(done, total), total)

    # The client warns if no pattern matches, so the file that began the snapshot is named too.
    present = [name for name in (CONFIG, ADAPTER_CONFIG) if (snapshot / name).is_file()]
    patterns = [glob.escape(name) for name in (*present, *names)]
    with _failures_explained(repo):
        snapshot_download(
            repo.id,
            revision=snapshot.name,
            cache_dir=repo.cache_dir,
            allow_patterns=patterns,
            tqdm_class=_bar_class(report),
        )
    report(total)


def _bar_class(report: Callable[[int], None]) -> Any:
    """A tqdm that draws nothing. The client makes several bars, and the furthest of those for bytes is reported."""
    from huggingface_hub.utils.tqdm import tqdm

    lock = threading.Lock()
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._in_bytes = options.get("unit") == "B"

        def update(self, count: float | None = 1) -> None:
            nonlocal furthest
            with lock:
                self.n += int(count or 0)
                if self._in_bytes and self.n > furthest:
                    furthest = self.n
                    report(furthest)

    return Bar


@contextmanager
def _failures_explained(repo: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's HTTP library, and so the base of its errors, changes between versions.
        raise CheckpointError(_explain(repo, error)) from error


def _explain(repo: Repository, error: Exception) -> str:
    from huggingface_hub import constants, errors

    model = repo.id
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms at {constants.ENDPOINT}/{model}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no branch, tag or commit {repo.revision or 'main'}. Check the spelling."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{model} is neither a folder here nor a model that the hub will give you. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not whole in the hub cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    if isinstance(error, OSError) and error.filename:
        cache = repo.cache_dir or constants.HF_HUB_CACHE
        return f"Cannot save {model} in {cache}: {error.strerror}. Point HF_HUB_CACHE elsewhere."
    cause = f"HTTP {status}" if status else (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".")
    return (
        f"Cannot download {model} from {constants.ENDPOINT}: {cause}. "
        "Check the connection and the free disk space and try again, or give a folder."
    )
