"""The adapters of `--lora-paths`: the front process finds and checks them, and each rank opens them again."""

from collections.abc import Sequence
from pathlib import Path

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.adapter import Adapter
from seamline.checkpoint.adapter_base import check_base
from seamline.checkpoint.config import Config
from seamline.checkpoint.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from seamline.checkpoint.locate import locate_adapter
from seamline.checkpoint.stamps import Stamps
from seamline.engine.preparation.memory import Shapes, rank_memory, tensor_shapes
from seamline.engine.settings import Settings, adapter_paths
from seamline.errors import CheckpointError
from seamline.loading.counting import BITS, CountingLoader
from seamline.loading.precision import Precision
from seamline.planning.plan import Plan

_ANY_PRECISION = Precision("float32", "float32", "float32", None)
_LOOKED_UP = "model.embed_tokens.weight"


def open_adapters(settings: Settings, config: Config, decoder: Decoder, stamps: Stamps | None = None) -> list[Adapter]:
    """In the order of their ids. No weight is read. Their files are added to `stamps`."""
    adapters, paths = [], adapter_paths(settings)
    shapes = _projections(decoder) if paths else {}
    for name, path in paths.items():
        try:
            folder = locate_adapter(path, download_dir=settings.locations.download_dir)
            if stamps:
                stamps.add(folder, (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
            adapters.append(Adapter(folder, decoder.name_map, shapes))
            check_base(adapters[-1].config.base, settings.model_path, config)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load the adapter {name} ({path}). {error}") from None
    return adapters


def reopen_adapters(folders: Sequence[str], decoder: Decoder) -> list[Adapter]:
    """For a rank, which takes the folders that the front process found, and never asks the hub itself."""
    shapes = _projections(decoder) if folders else {}
    return [Adapter(Path(folder), decoder.name_map, shapes) for folder in folders]


def adapter_bytes(adapters: Sequence[Adapter], decoder: Decoder, plan: Plan, rank: int, precision: Precision) -> int:
    """What the terms take on one rank, if each stack's experts are adapted like its first."""
    if not adapters:
        return 0
    counter, elements = CountingLoader(precision), 0
    rank_memory(counter, decoder, plan, rank)
    for stack in counter.stacks:
        latents = sum(pair.rank for adapter in adapters for pair in adapter.places(stack.source))
        members = stack.choice[1] if stack.choice and plan.layout.dwdp_size > 1 else stack.members
        elements += members * latents * (stack.inputs + stack.outputs)
    return int(elements * BITS[precision.dtype] / 8)


def _projections(decoder: Decoder) -> Shapes:
    shapes = tensor_shapes(CountingLoader(_ANY_PRECISION, names=True), decoder)
    return {name: shape for name, shape in shapes.items() if len(shape) == 2 and name != _LOOKED_UP}
