"""Whether the model that an adapter names as its base can be the one being served. Shapes alone often agree."""

import os
import re
from pathlib import Path

from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import ADAPTER_CONFIG
from seamline.checkpoint.hub_client import TAGGED_ID
from seamline.errors import CheckpointError

# Copies of one model differ in their owner, and in words like these.
_PACKAGING_WORD = re.compile(r"meta|hf|unsloth|bnb|\d+bit|awq|gptq|(mx)?fp\d+|bf16|int\d|dynamic|gguf|i1")


def check_base(base: str, model: str, config: Config) -> None:
    """Two hub ids must be copies of one model, and a folder must hold the same architecture. Else nothing is known."""
    if base and _differs(base, model, config):
        raise CheckpointError(
            f"It was trained on {base}, not on {model}. Serve that model, or if you mean to apply it to this one, "
            f"set base_model_name_or_path to null in {ADAPTER_CONFIG}."
        )


def _differs(base: str, model: str, config: Config) -> bool:
    try:
        base_config = Config.read(Path(base))
        # `save_pretrained` may write the name of another family's class, but it keeps the model type.
        same_type = bool(config.model_type) and base_config.model_type == config.model_type
        # A GGUF lists each architecture that it may have been converted from.
        return not same_type and base_config.architecture not in config.texts("architectures")
    except (CheckpointError, OSError, ValueError):  # not a folder on this machine
        return _is_hub_id(base) and _is_hub_id(model) and not _are_copies(base, model)


def _is_hub_id(model: str) -> bool:
    return "/" in model and bool(TAGGED_ID.fullmatch(model)) and not os.access(model, os.F_OK)


def _are_copies(base: str, model: str) -> bool:
    """A copy's name may begin with the original's owner, as in someone/Qwen_Qwen3-8B-GGUF."""
    with_owner = f"someone/{base.replace('/', '_')}"
    return _model_words(model) in (_model_words(base), _model_words(with_owner))


def _model_words(hub_id: str) -> list[str]:
    """The words of a hub id that tell which model it is."""
    name = hub_id.partition(":")[0].partition("/")[2].lower()
    return [word for word in re.split("[-_]", name) if not _PACKAGING_WORD.fullmatch(word)]
