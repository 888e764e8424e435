"""From the name of a model, a path or a hub id, to a folder on this machine."""

import difflib
import os
from collections.abc import Callable
from pathlib import Path

from seamline.checkpoint import hub
from seamline.checkpoint.contents import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    SINGLE,
    entry_file,
    require_adapter,
    require_config,
)
from seamline.checkpoint.files import is_plain_path
from seamline.checkpoint.hub import Progress, Repository
from seamline.errors import CheckpointError


def locate(
    model: str,
    weights: bool,
    progress: Progress | None = None,
    *,
    before_weights: Callable[[Path], object] = lambda folder: None,
    revision: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """The folder of `model`: a folder, a folder's config.json or a hub id.

    From the hub comes the config alone, or with `weights` all that is needed to run the model. `progress` gets the
    bytes downloaded and their total. If the weights are not there yet, `before_weights` gets the folder with the
    config, and may refuse it.
    """
    folder = _find(model, _local)
    if folder is None:
        return hub.fetch(Repository(model, revision, download_dir), weights, progress, before_weights)
    if weights and not any((folder / name).exists() for name in (SINGLE, INDEX)):
        before_weights(folder)
        entry_file(str(folder), [file.name for file in folder.iterdir()])
    return folder


def locate_adapter(adapter: str, *, download_dir: str | None = None) -> Path:
    """The folder of a PEFT adapter: a folder, a folder's adapter_config.json or a hub id."""
    return _find(adapter, _local_adapter) or hub.fetch_adapter(Repository(adapter, cache_dir=download_dir))


def _find(model: str, local: Callable[[Path], Path]) -> Path | None:
    """None for a hub id."""
    if not model.strip() or "\0" in model:
        raise CheckpointError(f"{model!r} names no model. Give a folder, or a hub id such as owner/name.")
    try:
        path = Path(model).expanduser()
        if path.exists():
            if not is_plain_path(str(folder := local(path))):
                raise CheckpointError(
                    f"The path {str(folder)!r} is not plain UTF-8. Rename the folder, or give a link to it."
                )
            return folder
        if not hub.ID.fullmatch(model):
            raise CheckpointError(f"{model} does not exist, and is not a hub id such as owner/name. {_hint(path)}")
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {model}: {error}. Check the path and its permissions.") from None
    return None


def _local_adapter(path: Path) -> Path:
    folder = path.parent if path.name == ADAPTER_CONFIG else path
    require_adapter([file.name for file in folder.iterdir()])
    return folder.absolute()


def _local(path: Path) -> Path:
    if not path.is_dir():
        if path.suffix == ".gguf":
            entry_file(str(path), [path.name])
        if path.name != CONFIG:
            raise CheckpointError(f"{path} is a file. Give the folder that holds the model's {CONFIG} and weights.")
        path = path.parent
    require_config(str(path), [file.name for file in path.iterdir()])
    return path.absolute()


def _hint(path: Path) -> str:
    siblings = [file.name for file in path.parent.iterdir()] if os.access(path.parent, os.R_OK | os.X_OK) else []
    close = difflib.get_close_matches(path.name, siblings, 1)
    return f"Did you mean {path.parent / close[0]}?" if close else "Check the path."
