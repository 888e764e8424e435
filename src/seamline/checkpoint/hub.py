"""Models from the Hugging Face hub, through its shared cache.

huggingface_hub's client takes a noticeable time to import, so only a download imports it.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seamline.checkpoint.contents import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMPANIONS,
    CONFIG,
    INDEX,
    SINGLE,
    VOCABULARIES,
    entry_file,
    require_adapter,
    require_config,
)
from seamline.checkpoint.index import read_index
from seamline.errors import CheckpointError

Progress = Callable[[int, int], None]  # bytes done, bytes in all

ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def fetch(model: str, weights: bool, progress: Progress | None) -> Path:
    """The cached snapshot of a hub model. The network is used only if a needed file is not in it."""
    cached = _cached_snapshot(model)
    if cached and not weights:
        return cached
    runnable = cached if cached and _has_weights(cached) else None
    if runnable and _has_tokenizer(runnable):
        return runnable
    try:
        return _download(model, weights, progress)
    except CheckpointError:
        raise
    except Exception as error:  # The client's HTTP library, and so the base of its errors, changes between versions.
        if runnable:  # Without a tokenizer it still serves token ids.
            return runnable
        raise CheckpointError(_explain(model, error)) from error


def fetch_adapter(adapter: str) -> Path:
    """Likewise, of a PEFT adapter. Its weights come last, so a snapshot that has them has everything."""
    if cached := _cached_snapshot(adapter, ADAPTER_WEIGHTS):
        return cached
    from huggingface_hub import HfApi, constants, hf_hub_download

    try:
        HfApi().model_info(adapter, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        require_adapter([file.path for file in HfApi().list_repo_tree(adapter)])
        snapshot = Path(hf_hub_download(adapter, ADAPTER_CONFIG)).parent
        return Path(hf_hub_download(adapter, ADAPTER_WEIGHTS, revision=snapshot.name)).parent
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(_explain(adapter, error)) from error


def _cached_snapshot(model: str, having: str = CONFIG) -> Path | None:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    try:
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        return snapshot if (snapshot / having).is_file() else None
    except (OSError, ValueError):
        return None


def _has_weights(snapshot: Path) -> bool:
    if (snapshot / SINGLE).is_file():
        return True
    return (snapshot / INDEX).is_file() and all((snapshot / file).is_file() for file in _shards(snapshot))


def _has_tokenizer(snapshot: Path) -> bool:
    return (snapshot / "tokenizer_config.json").is_file() and any((snapshot / name).is_file() for name in VOCABULARIES)


def _shards(snapshot: Path) -> list[str]:
    return sorted(set(read_index(snapshot / INDEX).values()))


def _download(model: str, weights: bool, progress: Progress | None) -> Path:
    from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download

    # The client's other calls retry for over 20 seconds. This one tells at once that the hub is out of reach.
    HfApi().model_info(model, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    tree = HfApi().list_repo_tree(model, recursive=True)
    sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    top = [name for name in sizes if "/" not in name]
    require_config(model, top)
    entry = entry_file(model, top) if weights else None

    def download(name: str, commit: str | None, report: Callable[[int], None] = lambda done: None) -> Path:
        bar: Any = functools.partial(_Bar, report)
        return Path(hf_hub_download(model, name, revision=commit, tqdm_class=bar))

    # The config comes by branch, which the cache remembers. The rest come by its commit, so that they all match.
    snapshot = download(CONFIG, None).parent
    if entry is None:
        return snapshot
    shards = _shards(download(INDEX, snapshot.name).parent) if entry == INDEX else [SINGLE]
    if absent := [name for name in shards if name not in sizes]:
        raise CheckpointError(f"{model} lacks {absent[0]}, which its index names. Use another copy of the model.")

    # The weights come last, so a snapshot that has them has everything.
    names = [name for name in (*COMPANIONS, *shards) if name in sizes and not (snapshot / name).is_file()]
    total = sum(sizes[name] for name in names)

    def advance(before: int, size: int, done: int) -> None:
        if progress:
            progress(before + min(done, size), total)

    before = 0
    for name in names:
        download(name, snapshot.name, functools.partial(advance, before, sizes[name]))
        advance(before, sizes[name], sizes[name])
        before += sizes[name]
    return snapshot


class _Bar:
    """Stands where the client expects a tqdm bar, and reports the bytes of one file that have arrived."""

    def __init__(self, report: Callable[[int], None], *_: object, initial: int = 0, total: int = 0, **__: object):
        self._report = report
        self.n = initial
        self.total = total

    def update(self, count: float | None = 1) -> None:
        self.n += int(count or 0)
        self._report(self.n)

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None  # The other methods of a bar only draw it.


def _explain(model: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms at {constants.ENDPOINT}/{model}, then run `hf auth login`."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{model} is neither a folder here nor a model that the hub will give you. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not whole in the hub cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {model} in {constants.HF_HUB_CACHE}: {error.strerror}. Point HF_HUB_CACHE elsewhere."
    cause = f"HTTP {status}" if status else (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".")
    return (
        f"Cannot download {model} from {constants.ENDPOINT}: {cause}. "
        "Check the connection and the free disk space and try again, or give a folder."
    )
