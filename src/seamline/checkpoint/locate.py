"""From the name of a model, a tokenizer or an adapter, which is a path or a hub id, to a folder on this machine.

A `revision` and a `download_dir` concern the hub alone. A folder is used as it is.
"""

import difflib
import os
from collections.abc import Callable
from pathlib import Path

from seamline.checkpoint import contents, hub
from seamline.checkpoint.contents import ADAPTER_CONFIG, CONFIG, INDEX, SINGLE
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
    """The folder of `model`: a folder, a folder's config.json or a hub id. It need not hold a tokenizer.

    From the hub comes the config alone, or with `weights` all that is needed to run the model. `progress` gets the
    bytes downloaded and their total. If the weights are not there yet, `before_weights` gets the folder with the
    config, and may refuse it.
    """
    folder = _find_local(model, "model", _model_folder)
    if folder is None:
        return hub.fetch_model(Repository(model, revision, download_dir), weights, progress, before_weights)
    has_weights = (folder / SINGLE).exists() or (folder / INDEX).exists()
    if weights and not has_weights:
        before_weights(folder)
        contents.entry_file(str(folder), _file_names(folder))  # raises, and says what the folder holds instead
    return folder


def locate_tokenizer(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder of a tokenizer: a folder, one of its tokenizer's files or a hub id. It needs no config or weights."""
    folder = _find_local(name, "tokenizer", _tokenizer_folder)
    return folder or hub.fetch_tokenizer(Repository(name, revision, download_dir))


def locate_adapter(adapter: str, *, download_dir: str | None = None) -> Path:
    """The folder of a PEFT adapter: a folder, a folder's adapter_config.json or a hub id."""
    folder = _find_local(adapter, "adapter", _adapter_folder)
    return folder or hub.fetch_adapter(Repository(adapter, cache_dir=download_dir))


def _find_local(name: str, kind: str, folder_of: Callable[[Path], Path]) -> Path | None:
    """The folder that `folder_of` finds at the path `name`. None if there is no such path and `name` is a hub id."""
    if not name.strip() or "\0" in name:
        raise CheckpointError(f"{name!r} names no {kind}. Give a folder, or a hub id such as owner/name.")
    try:
        path = Path(name).expanduser()
        if not path.exists():
            if hub.REPO_ID.fullmatch(name):
                return None
            raise CheckpointError(f"{name} does not exist, and is not a hub id such as owner/name. {_hint(path)}")
        folder = folder_of(path).absolute()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {name}: {error}. Check the path and its permissions.") from None
    if not is_plain_path(str(folder)):
        raise CheckpointError(f"The path {str(folder)!r} is not plain UTF-8. Rename the folder, or give a link to it.")
    return folder


def _model_folder(path: Path) -> Path:
    if path.is_dir():
        folder = path
    elif path.name == CONFIG:
        folder = path.parent
    elif path.suffix == ".gguf":
        raise contents.gguf_error(str(path))
    else:
        raise CheckpointError(f"{path} is a file. Give the folder that holds the model's {CONFIG} and weights.")
    contents.require_config(str(folder), _file_names(folder))
    return folder


def _tokenizer_folder(path: Path) -> Path:
    if path.is_dir():
        folder = path
    elif path.name in contents.TOKENIZER_FILES:
        folder = path.parent
    else:
        raise CheckpointError(f"{path} is a file. Give the folder that holds the tokenizer's files.")
    contents.require_tokenizer(str(folder), _file_names(folder))
    return folder


def _adapter_folder(path: Path) -> Path:
    folder = path.parent if path.name == ADAPTER_CONFIG else path
    contents.require_adapter(_file_names(folder))
    return folder


def _file_names(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir()]


def _hint(missing: Path) -> str:
    can_list = os.access(missing.parent, os.R_OK | os.X_OK)
    siblings = _file_names(missing.parent) if can_list else []
    close = difflib.get_close_matches(missing.name, siblings, n=1)
    return f"Did you mean {missing.parent / close[0]}?" if close else "Check the path."
