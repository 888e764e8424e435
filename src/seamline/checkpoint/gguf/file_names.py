"""What the names of GGUF files tell: the parts of a split set, and which of a repository's files a tag means."""

import re
from collections.abc import Collection

from seamline.checkpoint.contents import is_mac_metadata
from seamline.errors import CheckpointError

SUFFIX = ".gguf"
HEADER_SUFFIX = ".header-only"  # follows the name of a file of which only the header was downloaded
MAX_PARTS = 4096
MAX_LISTED = 40

_PART = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>(?i:\.gguf)(\.header-only)?)", re.ASCII
)
# Most files with these names lie beside a model: the data that it was quantised with, and drafts.
_COMPANION = re.compile(r"imatrix|(^|[-.])(mtp|eagle3|dflash|dspark)-")
_VISION_TOWER = "mmproj"
_TAG = re.compile(r"[-./]((UD-)?\w+)$", re.ASCII)


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def part_names(name: str) -> list[str]:
    """All files of the split set that `name` belongs to, in order. For any other file, just that."""
    part = _PART.fullmatch(name)
    if not part:
        return [name]
    count = int(part["count"])
    if not 1 <= int(part["number"]) <= count <= MAX_PARTS:
        raise CheckpointError(f"{name} is not named as one of at most {MAX_PARTS:,} parts. Give it its own name back.")
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def models_among(names: Collection[str], tag: str | None = None) -> list[str]:
    """The first file of each model that the tag may mean, even where that file is missing.

    As in llama.cpp, a tag is any whole words of a path, in any case: F16 is not BF16, nor Q2_K a Q2_K_L. A file that
    is named like a companion counts only if no other does.
    """
    models = sorted({_first_part(name) for name in names if has_gguf_suffix(name) and not is_mac_metadata(name)})
    if tag:
        if _first_part(tag) in models:
            return [_first_part(tag)]
        words = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
        models = [model for model in models if words.search(model)]
    models = [model for model in models if _VISION_TOWER not in _file_name(model)]
    return [model for model in models if not _COMPANION.search(_file_name(model))] or models


def choose(repo_id: str, names: Collection[str], tag: str | None) -> str:
    """The first file of the one model that the tag means. Without a tag there must be only one."""
    models, matches = models_among(names), models_among(names, tag)
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise CheckpointError(f"{repo_id} has no GGUF model. Leave out :{tag}, or name a repository of GGUF files.")

    if not matches:
        problem = f"has no GGUF model with the tag {tag}"
    elif tag:
        problem = f"has {len(matches)} GGUF models with the tag {tag}"
    else:
        problem = f"has {len(matches)} GGUF models"
    tags = [_own_tag(model, names) for model in (matches or models)[: MAX_LISTED + 1]]
    raise CheckpointError(f"{repo_id} {problem}. Name one as in {repo_id}:{tags[0]}. The choices are {listed(tags)}.")


def listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED]) + (" and more" if len(names) > MAX_LISTED else "")


def _first_part(name: str) -> str:
    part = _PART.fullmatch(name)
    return f"{part['stem']}-00001-of-{part['count']}{part['suffix']}" if part else name


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _own_tag(model: str, names: Collection[str]) -> str:
    """The last word of its name, such as Q4_K_M, if that means no other. Otherwise its whole path."""
    part = _PART.fullmatch(model)
    last_word = _TAG.search(part["stem"] if part else model[: -len(SUFFIX)])
    return last_word[1] if last_word and models_among(names, last_word[1]) == [model] else model
