"""What to tell someone whose name for a model is no path on this machine, and no hub id. It needs no network."""

import difflib
import os
import re
from pathlib import Path
from urllib.parse import unquote

from seamline.checkpoint.gguf.file_names import has_gguf_suffix

_OWNER_AND_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
# As a browser shows it, or as Ollama takes it.
_HUB_ADDRESS = re.compile(
    rf"((https?://)?(www\.)?(huggingface|hf)\.co/|hf://){_OWNER_AND_REPO}(:(?P<tag>[^\s:]+))?"
    r"(/(resolve|blob|tree)/(?P<revision>[^/?#]+))?(/(?P<file>[^?#]*))?([?#].*)?",
    re.ASCII,
)
_FILE_IN_REPO = re.compile(rf"{_OWNER_AND_REPO}/(?P<file>.+)", re.ASCII)


def explain_wrong_name(name: str, hub_id: re.Pattern[str]) -> str | None:
    """For a `name` at which nothing exists. None if it may be a hub id."""
    path = Path(name).expanduser()
    if path.is_symlink():
        target = path.parent / path.readlink()
        return f"{name} is a broken link: {target} does not exist. {_close_match(target)}"
    if address := _HUB_ADDRESS.fullmatch(name):
        return f"{name} is a web address. Give its hub id: {_as_hub_id(address, hub_id)}"
    if "://" in name:
        return f"{name} is a web address. Download it and give its path, or give a hub id such as owner/name."

    # A few repositories are named like a file, so owner/name.gguf is a path only if that folder is here.
    is_file_name = has_gguf_suffix(name) and ":" not in name
    if is_file_name and path.parent.is_dir():
        return f"The file {name} does not exist. {_close_match(path)}"
    if hub_id.fullmatch(name):
        return None
    problem = f"{name} does not exist, and is not a hub id such as owner/name."
    if is_file_name and (in_repo := _FILE_IN_REPO.fullmatch(name)):
        tagged = f"{in_repo['repo']}:{in_repo['file']}"
        if hub_id.fullmatch(tagged):
            return f"{problem} Check the path, or for a file on the hub write {tagged}"
    return f"{problem} {_close_match(path)}"


def _as_hub_id(address: re.Match[str], hub_id: re.Pattern[str]) -> str:
    file = unquote(address["file"] or "")
    tag = file if has_gguf_suffix(file) else address["tag"]
    tagged = f"{address['repo']}:{tag}"
    name = tagged if tag and hub_id.fullmatch(tagged) else address["repo"]
    revision = unquote(address["revision"] or "main")
    return name if revision == "main" else f"{name} --revision {revision}"


def _close_match(missing: Path) -> str:
    can_list = os.access(missing.parent, os.R_OK | os.X_OK) and missing.parent.is_dir()
    siblings = [file.name for file in missing.parent.iterdir() if os.access(file, os.F_OK)] if can_list else []
    close = difflib.get_close_matches(missing.name, siblings, n=1)
    return f"Did you mean {missing.parent / close[0]}?" if close else "Check the path."
