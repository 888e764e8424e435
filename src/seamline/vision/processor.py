"""Scales an image to whole tokens and cuts it into patches, as transformers' Qwen2VLImageProcessorPil does."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from seamline.checkpoint.contents import IMAGE_PROCESSOR, PROCESSOR
from seamline.checkpoint.files import read_json
from seamline.checkpoint.section import Section
from seamline.errors import CheckpointError, InputError
from seamline.vision.config import CHANNELS, VisionConfig

MAX_ASPECT_RATIO = 200

# What transformers takes for a key that the file lacks.
_DEFAULT_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEFAULT_STD = (0.26862954, 0.26130258, 0.27577711)
_DEFAULT_MIN_PIXELS = 56 * 56
_DEFAULT_MAX_PIXELS = 28 * 28 * 1280

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Patches:
    """`values` is `[patches, channels * frames * patch * patch]`. Tokens come by rows, as do the patches of each."""

    values: Floats
    rows: int  # of tokens
    columns: int


class Processor:
    def __init__(self, folder: Path, config: VisionConfig, max_tokens: int | None) -> None:
        """An image that would take more than `max_tokens` is scaled down further than the model asks."""
        self._config = config
        self._max_tokens = max_tokens
        file_name, settings = _read_settings(folder, config.token_side)
        settings.require("patch_size", config.patch_size)
        settings.require("temporal_patch_size", config.temporal_patch_size)
        settings.require("merge_size", config.merge_size)
        settings.require("do_resize", True)
        resample = settings.size("resample", default=Image.Resampling.BICUBIC, minimum=0, maximum=max(Image.Resampling))
        self._resample = Image.Resampling(resample)
        self._lookup_table = _lookup_table(file_name, settings)

        size = settings.section("size")
        nested_min_pixels = size.size("shortest_edge", "min_pixels", default=_DEFAULT_MIN_PIXELS)
        nested_max_pixels = size.size("longest_edge", "max_pixels", default=_DEFAULT_MAX_PIXELS)
        self._max_pixels = settings.size("max_pixels", default=nested_max_pixels)
        if max_tokens:
            self._max_pixels = min(self._max_pixels, max_tokens * config.token_side**2)
        self._min_pixels = min(settings.size("min_pixels", default=nested_min_pixels), self._max_pixels)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tokens: as near to the image's own size as the limits on its area allow."""
        if min(width, height) == 0 or max(width, height) / min(width, height) > MAX_ASPECT_RATIO:
            raise InputError(
                f"It is {width} by {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other. "
                "Crop it."
            )
        side = self._config.token_side
        rows = round(height / side)
        columns = round(width / side)
        pixels = rows * columns * side**2
        if pixels > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            rows = max(1, math.floor(height / shrink / side))
            columns = max(1, math.floor(width / shrink / side))
        elif pixels < self._min_pixels:
            grow = math.sqrt(self._min_pixels / (height * width))
            rows = math.ceil(height * grow / side)
            columns = math.ceil(width * grow / side)

        # Rounding up may pass the limit on pixels. The model's own limit puts up with that, but the user's is strict.
        if self._max_tokens and rows * columns > self._max_tokens:
            short = min(rows, columns, math.isqrt(self._max_tokens))
            long = min(max(rows, columns), self._max_tokens // short)
            return (short, long) if rows <= columns else (long, short)
        return rows, columns

    def patches(self, image: Image.Image) -> Patches:
        """Scale, normalise and cut an RGB image."""
        config = self._config
        rows, columns = self.grid(*image.size)
        resized = image.resize((columns * config.token_side, rows * config.token_side), self._resample)

        merge, patch = config.merge_size, config.patch_size
        pixels = np.asarray(resized).reshape(rows, merge, patch, columns, merge, patch, CHANNELS)
        pixels = pixels.transpose(0, 3, 1, 4, 6, 2, 5)  # [rows, columns, merge, merge, channels, patch, patch]
        pixels = pixels.reshape(-1, CHANNELS, 1, patch**2)  # [patches, channels, one frame, pixels]

        values = np.empty((len(pixels), CHANNELS, config.temporal_patch_size, patch**2), np.float32)
        for channel, table in enumerate(self._lookup_table):
            values[:, channel] = table[pixels[:, channel]]
        return Patches(values.reshape(len(values), -1), rows, columns)


def _read_settings(folder: Path, token_side: int) -> tuple[str, Section]:
    """The name of the file with the settings, and the settings.

    transformers 5 nests them in the processor's file, and gave them their own before.
    """
    if (folder / PROCESSOR).exists():
        processor = Section.of_file(PROCESSOR, read_json(folder / PROCESSOR))
        if processor.has("image_processor"):
            return PROCESSOR, processor.section("image_processor")
    if (folder / IMAGE_PROCESSOR).exists():
        return IMAGE_PROCESSOR, Section.of_file(IMAGE_PROCESSOR, read_json(folder / IMAGE_PROCESSOR))
    as_published = {
        "min_pixels": 64 * token_side**2,
        "max_pixels": 16384 * token_side**2,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    return IMAGE_PROCESSOR, Section.of_file(IMAGE_PROCESSOR, as_published)


def _lookup_table(file_name: str, settings: Section) -> Floats:
    """`[channels, 256]`: what each value of a byte becomes, rescaled and normalised."""

    def by_channel(key: str, default: tuple[float, ...]) -> Floats:
        is_one_number = settings.has(key) and not settings.is_list(key)
        numbers = (settings.number(key),) if is_one_number else settings.numbers(key, default=default)
        if len(numbers) not in (1, CHANNELS):
            raise CheckpointError(
                f"{key} in {file_name} has {len(numbers)} entries. Give one for each of red, green and blue."
            )
        return np.array(numbers, np.float32)[:, None]

    scale = settings.number("rescale_factor", default=1 / 255) if settings.flag("do_rescale", default=True) else 1.0
    with np.errstate(all="ignore"):
        table = np.tile(np.arange(256) * scale, (CHANNELS, 1)).astype(np.float32)
        if settings.flag("do_normalize", default=True):
            table = (table - by_channel("image_mean", _DEFAULT_MEAN)) / by_channel("image_std", _DEFAULT_STD)
    if not np.isfinite(table).all():
        raise CheckpointError(f"{file_name} makes pixels infinite. Correct its image_std or rescale_factor.")
    return table
