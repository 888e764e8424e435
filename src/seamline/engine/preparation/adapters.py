"""The adapters of `--lora-paths`: the engine process finds and checks them, and each rank opens them again."""

from collections.abc import Sequence
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.adapter import Adapter
from seamline.checkpoint.adapter_base import check_base
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from seamline.checkpoint.locate import locate_adapter
from seamline.checkpoint.stamps import Stamps
from seamline.engine.preparation.weight_check import Shapes, needed_tensors
from seamline.engine.settings import Settings, adapter_paths
from seamline.errors import CheckpointError

_EMBEDDING = "model.embed_tokens.weight"


def open_adapters(settings: Settings, config: Config, decoder: Decoder, stamps: Stamps | None = None) -> list[Adapter]:
    """In the order of their ids. No weight is read. Their files are added to `stamps`."""
    paths = adapter_paths(settings)
    if not paths:
        return []
    shapes = _adaptable_tensors(decoder)
    adapters = []
    for name, path in paths.items():
        try:
            folder = locate_adapter(path, download_dir=settings.locations.download_dir)
            if stamps:
                stamps.add(folder, (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
            adapter = Adapter(folder, decoder.name_map, shapes)
            check_base(adapter.config.base, settings.model_path, config)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load the adapter {name} ({path}). {error}") from None
        adapters.append(adapter)
    return adapters


def reopen_adapters(folders: Sequence[str], decoder: Decoder) -> list[Adapter]:
    """For a rank, which takes the folders that the engine process found, and never asks the hub itself."""
    if not folders:
        return []
    shapes = _adaptable_tensors(decoder)
    return [Adapter(Path(folder), decoder.name_map, shapes) for folder in folders]


def _adaptable_tensors(decoder: Decoder) -> Shapes:
    """Every matrix but the embedding, which is looked up and not multiplied."""
    return {name: shape for name, shape in needed_tensors(decoder).items() if len(shape) == 2 and name != _EMBEDDING}
