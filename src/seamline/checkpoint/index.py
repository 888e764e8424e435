"""Which file of a checkpoint holds each tensor. An index names only files of its own folder."""

import os
from pathlib import Path, PurePosixPath

from seamline.checkpoint.contents import INDEX, SINGLE, entry_file
from seamline.checkpoint.files import brief, is_plain_path, read_json
from seamline.checkpoint.header import Stored, read_header
from seamline.checkpoint.stamps import Stamps
from seamline.errors import CheckpointError


def stored_in(folder: Path) -> dict[str, Stored]:
    """Every header is checked. What the index does not name is left out."""
    if entry_file(str(folder), [file.name for file in folder.glob("*")]) == SINGLE:
        return read_header(folder / SINGLE)
    files = read_index(folder / INDEX)
    headers = {file: read_header(_shard(folder, file)) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in headers[file]:
            raise CheckpointError(f"{folder / file} lacks {name}, which {INDEX} puts there. Download both again.")
    return {name: headers[file][name] for name, file in files.items()}


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    return sorted(set(read_index(folder / INDEX).values()))


def stamp_weights(folder: Path, stamps: Stamps) -> None:
    stamps.add(folder, (SINGLE, INDEX))
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        stamps.add(folder, shard_names(folder))


def read_index(path: Path) -> dict[str, str]:
    """For each tensor, its file, as a relative path that does not climb. The files need not be there yet."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{path} has no weight_map from tensor names to files. Download it again.")
    checked = set()
    for name, file in files.items():
        if not isinstance(file, str) or (file not in checked and not _stays_inside(file)):
            raise CheckpointError(
                f"{path} puts {name} in {brief(file)}, which is not a safetensors file inside its folder. "
                "Correct the index, or download it again."
            )
        checked.add(file)
    return files


def _stays_inside(file: str) -> bool:
    path = PurePosixPath(file)
    plain = is_plain_path(file) and "\\" not in file
    return plain and path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


def _shard(folder: Path, file: str) -> Path:
    """A linked folder would let the index choose any file beyond it. A linked file leaves the index no choice."""
    path = folder / file
    if not (parent := Path(os.path.realpath(path.parent))).is_relative_to(os.path.realpath(folder)):
        raise CheckpointError(
            f"{folder / INDEX} names {file}, and a link takes that outside its folder, to {parent}. "
            "Move the file into the folder, or link to the file itself."
        )
    return path
