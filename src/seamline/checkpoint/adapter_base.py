"""Whether the model that an adapter names as its base can be the one being served. Shapes alone often agree."""

import os
import re
from pathlib import Path

from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import ADAPTER_CONFIG
from seamline.checkpoint.hub_client import TAGGED_ID
from seamline.errors import CheckpointError

# Copies of one model differ in their owner, and in words like these.
_PACKAGING_WORD = re.compile(
    r"meta|hf|unsloth|quantized|bnb|awq|gptq|autoround|gguf|i1|imatrix"  # who made it, and with what
    r"|\d+bit|(mx|nv)?fp\d+(a16)?|b?f16|int\d|w\d+a\d+|dynamic|static|block|gs?(32|64|128)"  # its precision
    r"|[it]?q\d(_(k|\d|nl|x*[sml]))*"  # that of a GGUF, such as Q4_K_M
)
_WORD = re.compile(rf"(?P<packaging>{_PACKAGING_WORD.pattern})(?![a-z\d])|[a-z\d]+")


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
    """A copy's name may begin with an owner and an underscore, as in someone/Qwen_Qwen3-8B-GGUF."""
    base_name, name = (hub_id.lower().partition(":")[0].partition("/")[2] for hub_id in (base, model))
    without_owner = name.removeprefix(f"{base.lower().partition('/')[0]}_")
    if "gguf" in name and "_" in name:  # the base may be a copy too, so the owner need not be its own
        without_owner = name.partition("_")[2]
    return _model_words(base_name) in (_model_words(name), _model_words(without_owner))


def _model_words(name: str) -> list[str]:
    """The words of a repository's name that tell which model it is."""
    return [word[0] for word in _WORD.finditer(name) if not word["packaging"]]
