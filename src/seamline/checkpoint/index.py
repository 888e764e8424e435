"""Which file of a checkpoint holds each tensor. An index names only files of its own folder."""

import os
from pathlib import Path, PurePosixPath

from seamline.checkpoint.contents import INDEX, SINGLE, entry_file, find_entry_file
from seamline.checkpoint.files import brief, is_plain_path, read_json
from seamline.checkpoint.header import StoredTensor, read_header
from seamline.checkpoint.stamps import Stamps
from seamline.errors import CheckpointError


def stored_in(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of a folder, by their stored names. What the index does not name is left out."""
    entry = entry_file(str(folder), _file_names(folder))
    if entry != INDEX:
        return read_header(folder / entry)

    weight_map = read_index(folder / INDEX)
    headers = {shard: read_header(_shard_path(folder, shard)) for shard in sorted(set(weight_map.values()))}
    tensors = {}
    for name, shard in weight_map.items():
        if name not in headers[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {INDEX} puts there. Download both again.")
        tensors[name] = headers[shard][name]
    return tensors


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    return sorted(set(read_index(folder / INDEX).values()))


def stamp_weights(folder: Path, stamps: Stamps) -> None:
    """Stamp every file that `stored_in` would read."""
    stamps.add(folder, (SINGLE, INDEX))
    entry = find_entry_file(_file_names(folder))
    if entry:
        stamps.add(folder, shard_names(folder) if entry == INDEX else [entry])


def read_index(path: Path) -> dict[str, str]:
    """For each tensor, its file, as a relative path that does not climb. The files need not be there yet."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map from tensor names to files. Download it again.")
    checked: set[str] = set()  # an index has many tensors and few files
    for name, shard in weight_map.items():
        is_valid = isinstance(shard, str) and (shard in checked or _is_shard_name(shard))
        if not is_valid:
            raise CheckpointError(
                f"{path} puts {name} in {brief(shard)}, which is not a safetensors file inside its folder. "
                "Correct the index, or download it again."
            )
        checked.add(shard)
    return weight_map


def _file_names(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*")]


def _is_shard_name(shard: str) -> bool:
    if not is_plain_path(shard) or "\\" in shard:
        return False
    path = PurePosixPath(shard)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


def _shard_path(folder: Path, shard: str) -> Path:
    """A linked folder would let the index choose any file beyond it. A linked file leaves the index no choice."""
    path = folder / shard
    real_parent = Path(os.path.realpath(path.parent))
    if not real_parent.is_relative_to(os.path.realpath(folder)):
        raise CheckpointError(
            f"{folder / INDEX} names {shard}, and a link takes that outside its folder, to {real_parent}. "
            "Move the file into the folder, or link to the file itself."
        )
    return path
