"""How wide a quantised checkpoint's weights are. The cost model needs only that, not the means to load them."""

from dataclasses import dataclass

from seamline.checkpoint.config import Config
from seamline.checkpoint.files import brief
from seamline.loading.loader import Role
from seamline.loading.precision import Precision
from seamline.models.registry import describe

_HINTS = {"fp4": "fp4", "fp8": "fp8", "e4m3": "fp8"}  # within a quant_method or quant_algo


@dataclass(frozen=True)
class StoredPrecision(Precision):
    """Such checkpoints leave the vocabulary and the routers as they were."""

    bulk: str = "bfloat16"

    def format(self, stored: str, role: Role, grain: int) -> str:
        return self.bulk if role is Role.BULK else super().format(stored, role, grain)


def as_stored(precision: Precision, config: Config, bulk: str | None = None) -> tuple[Precision, list[str]]:
    """The precision to cost, and a note if that is not simply the one given. `bulk` overrides the config."""
    scheme = config.quantization
    if not bulk:
        precision = precision.with_files(config, describe(config).name_map)
    if precision.quantization or not (scheme or bulk):
        return precision, []
    if precision.scheme and not bulk:
        return precision, ["Its layers' weights are counted as fp8."]
    if bulk := bulk or _format(scheme):
        widths = precision.stored, precision.dtype, precision.cache
        return StoredPrecision(*widths, None, bulk), [f"Its layers' weights are counted as {bulk}."]
    return precision, [f"The width of {brief(scheme.get('quant_method'))} weights is unknown, so they count in full."]


def _format(scheme: dict[str, object]) -> str | None:
    names = f"{scheme.get('quant_method')} {scheme.get('quant_algo')}".lower()
    for hint, format in _HINTS.items():
        if hint in names:
            return format
    # compressed-tensors describes the weights of each group of layers; AWQ, GPTQ and bitsandbytes, all at once.
    groups = scheme.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    weights = group.get("weights") if isinstance(group, dict) else scheme
    if not isinstance(weights, dict):
        return None
    for bits in (4, 8):
        if bits in (weights.get("num_bits"), weights.get("bits")) or weights.get(f"load_in_{bits}bit") is True:
            return f"{'fp' if weights.get('type') == 'float' else 'int'}{bits}"
    return None
