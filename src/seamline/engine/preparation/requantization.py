"""Says what `--quantization` does to a checkpoint that is quantised already."""

from dataclasses import replace

from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.engine.preparation.dtypes import precision_of
from seamline.engine.settings import Settings
from seamline.kernels.operands import Matrix
from seamline.loading.counting import CountingLoader
from seamline.loading.loader import Linear
from seamline.loading.precision import Precision
from seamline.planning.layout import Layout


def notes_on_requantization(settings: Settings, config: Config, decoder: Decoder) -> list[str]:
    """At most one. There is none for a checkpoint of plain floats."""
    if not settings.quantization:
        return []
    precision = precision_of(settings, config, decoder)
    if settings.reads_weights:
        precision = precision.with_files(config, decoder.name_map)
    effect = _EffectOfFlag(precision)
    for _ in decoder.load(decoder.plan(Layout()), 0, effect, CountingLoader(precision)):
        pass

    flag = f"--quantization {settings.quantization}"
    if not effect.meets_codes:
        return []
    if effect.rounds_codes:
        return [f"{flag} rounds stored weights a second time, which loses accuracy. Leave it out to keep them."]
    if effect.rounds_floats:
        return [f"{flag} has no effect on the checkpoint's quantised matrices. It rounds only those left in floats."]
    return [f"{flag} has no effect: the checkpoint is quantised already."]


class _EffectOfFlag(CountingLoader):
    """Compares each matrix's format with the one that it would have without the flag."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(precision)
        self._without_flag = replace(precision, quantization=None)
        self.meets_codes = False
        self.rounds_codes = False
        self.rounds_floats = False

    def matrix(self, linear: Linear) -> Matrix:
        has_codes = any(format.is_quantized for format in self.precision.stored_formats(linear))
        is_rounded = self.precision.format_of(linear) != self._without_flag.format_of(linear)
        self.meets_codes |= has_codes
        self.rounds_codes |= is_rounded and has_codes
        self.rounds_floats |= is_rounded and not has_codes
        return super().matrix(linear)
