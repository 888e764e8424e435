"""The metadata and the tensors of a GGUF model, which is one file or a split set of several."""

import os
from dataclasses import dataclass
from pathlib import Path

from seamline.checkpoint.files import brief, opened
from seamline.checkpoint.gguf.file_names import HEADER_SUFFIX, part_names
from seamline.checkpoint.gguf.header import MAX_TENSORS, REMEDY, Header, parse_header
from seamline.checkpoint.gguf.metadata import Metadata
from seamline.checkpoint.header import StoredTensor
from seamline.checkpoint.stamps import Stamp
from seamline.checkpoint.weight_file import WeightFile
from seamline.errors import CheckpointError

_FLOAT_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_SAME_DOWNLOAD = "Download all parts again, from one place."


@dataclass(frozen=True)
class SplitSet:
    metadata: Metadata  # the first file's
    tensors: dict[str, StoredTensor]  # of all files, under llama.cpp's names


def read_split_set(first: Path) -> SplitSet:
    paths = [first.with_name(name) for name in part_names(first.name)]
    if first != paths[0]:
        raise CheckpointError(f"{first} is a later part of a split set. Give the first, {paths[0].name}.")

    metadata: Metadata | None = None
    tensors: dict[str, StoredTensor] = {}
    for index, path in enumerate(paths):
        header, file = _read_part(path)
        if metadata is None:
            metadata = Metadata(header.values, file)
        _check_place(path, header, index, len(paths), metadata.get("split.tensors.count"))
        for name, info in header.tensors.items():
            if name in tensors:
                raise CheckpointError(f"{path} and {tensors[name].path.name} both hold {name}. {_SAME_DOWNLOAD}")
            dtype = _FLOAT_NAMES.get(info.type, info.type)
            offset_bytes = header.data_start + info.offset_bytes
            tensors[name] = StoredTensor(file, dtype, info.shape, offset_bytes, info.size_bytes)
        if len(tensors) > MAX_TENSORS:
            raise CheckpointError(f"With {path}, the set has more tensors than the limit of {MAX_TENSORS:,}. {REMEDY}")

    assert metadata is not None
    declared = metadata.get("split.tensors.count")
    if len(paths) > 1 and declared != len(tensors):
        raise CheckpointError(
            f"{first} declares {brief(declared)} tensors, and its parts hold {len(tensors)}. {_SAME_DOWNLOAD}"
        )
    return SplitSet(metadata, tensors)


def _read_part(path: Path) -> tuple[Header, WeightFile]:
    if not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises for a name that is too long
        raise CheckpointError(f"The GGUF file {path} is missing. Download it into that folder.")
    with opened(path) as file:
        stamp = Stamp.of(os.fstat(file.fileno()))
        file_bytes = None if path.name.endswith(HEADER_SUFFIX) else stamp.size_bytes
        header = parse_header(str(path), lambda offset, size: os.pread(file.fileno(), size, offset), file_bytes)
    return header, WeightFile(path, stamp)


def _check_place(path: Path, header: Header, index: int, count: int, num_tensors: object) -> None:
    """A file's own account of its place must agree with its name, and with the first file."""
    own_index = header.values.get("split.no", 0)
    own_count = header.values.get("split.count") or 1  # llama.cpp writes 0 when it merges a set
    if (own_index, own_count) != (index, count):
        own_number = own_index + 1 if isinstance(own_index, int) else own_index
        raise CheckpointError(
            f"{path} says that it is part {brief(own_number)} of {brief(own_count)}, and by its name it is part "
            f"{index + 1} of {count}. Keep the names of a split set as they were, such as model-00001-of-00003.gguf."
        )
    if header.values.get("split.tensors.count") != num_tensors:
        raise CheckpointError(f"{path} belongs to another split set than its first part does. {_SAME_DOWNLOAD}")
