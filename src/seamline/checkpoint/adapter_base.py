"""Whether the model that an adapter names as its base can be the one being served. Shapes alone often agree."""

import os
import re
from pathlib import Path

from seamline.checkpoint import hub
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import ADAPTER_CONFIG
from seamline.errors import CheckpointError

# Copies of one model differ in their owner, and in words like these.
_PACKAGING = re.compile(r"meta|hf|unsloth|bnb|\d+bit|awq|gptq|(mx)?fp\d+|bf16|int\d|dynamic")


def check_base(base: str, model: str, config: Config) -> None:
    """Two hub ids must be copies of one model, and a folder must hold the same architecture. Else nothing is known."""
    try:
        differs = bool(base) and Config.read(Path(base)).architecture != config.architecture
    except (CheckpointError, OSError, ValueError):  # not a folder on this machine
        differs = _is_on_hub(base) and _is_on_hub(model) and _words(base) != _words(model)
    if differs:
        raise CheckpointError(
            f"It was trained on {base}, not on {model}. Serve that model, or if you mean to apply it to this one, "
            f"set base_model_name_or_path to null in {ADAPTER_CONFIG}."
        )


def _is_on_hub(model: str) -> bool:
    return "/" in model and bool(hub.REPO_ID.fullmatch(model)) and not os.access(model, os.F_OK)


def _words(model: str) -> list[str]:
    return [word for word in re.split("[-_]", model.partition("/")[2].lower()) if not _PACKAGING.fullmatch(word)]
