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

MOST_ASPECT = 200

# What transformers takes for a key that the file lacks.
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LEAST_PIXELS, _MOST_PIXELS = 56 * 56, 28 * 28 * 1280

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Patches:
    """`values` is `[patches, channels * frames * patch * patch]`. Tokens come by rows, as do the patches of each."""

    values: Floats
    rows: int  # of tokens
    columns: int


class Processor:
    def __init__(self, folder: Path, spec: VisionConfig, most_tokens: int | None) -> None:
        """An image that would take more than `most_tokens` is scaled down further than the model asks."""
        self._spec = spec
        self._side = spec.patch * spec.merge  # of a token, in pixels
        name, c = _settings(folder, self._side)
        for key, value in (
            ("patch_size", spec.patch),
            ("temporal_patch_size", spec.frames),
            ("merge_size", spec.merge),
        ):
            c.require(key, value)
        c.require("do_resize", True)
        c.require("resample", *map(int, Image.Resampling))
        self._resample = Image.Resampling(c.size("resample", default=Image.Resampling.BICUBIC, least=0))
        size = c.section("size")
        least = c.size("min_pixels", default=size.size("shortest_edge", "min_pixels", default=_LEAST_PIXELS))
        most = c.size("max_pixels", default=size.size("longest_edge", "max_pixels", default=_MOST_PIXELS))
        self._most_tokens = most_tokens or math.inf
        self._most_pixels = min(most, self._most_tokens * self._side**2)
        self._least_pixels = min(least, self._most_pixels)
        self._levels = _levels(name, c)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tokens: as near to the image's own size as the limits on its area allow."""
        if not min(width, height) or max(width, height) / min(width, height) > MOST_ASPECT:
            raise InputError(
                f"It is {width} by {height} pixels, and one side may be at most {MOST_ASPECT} times the other. Crop it."
            )
        side, sides = self._side, (height, width)
        rows, columns = (round(each / side) for each in sides)
        if rows * columns * side**2 > self._most_pixels:
            shrink = math.sqrt(height * width / self._most_pixels)
            rows, columns = (max(1, math.floor(each / shrink / side)) for each in sides)
        elif rows * columns * side**2 < self._least_pixels:
            grow = math.sqrt(self._least_pixels / (height * width))
            rows, columns = (math.ceil(each * grow / side) for each in sides)
        if rows * columns > self._most_tokens:  # rounding up, which the model's own limit puts up with
            short = min(rows, columns, math.isqrt(int(self._most_tokens)))
            long = min(max(rows, columns), int(self._most_tokens) // short)
            rows, columns = (short, long) if rows <= columns else (long, short)
        return rows, columns

    def patches(self, image: Image.Image) -> Patches:
        """Of an RGB image."""
        spec, (rows, columns) = self._spec, self.grid(*image.size)
        pixels = np.asarray(image.resize((columns * self._side, rows * self._side), self._resample))
        cut = pixels.reshape(rows, spec.merge, spec.patch, columns, spec.merge, spec.patch, CHANNELS)
        by_patch = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, CHANNELS, 1, spec.patch**2)
        values = np.empty((len(by_patch), CHANNELS, spec.frames, spec.patch**2), np.float32)
        for channel, levels in enumerate(self._levels):
            values[:, channel] = levels[by_patch[:, channel]]
        return Patches(values.reshape(len(values), -1), rows, columns)


def _settings(folder: Path, side: int) -> tuple[str, Section]:
    """transformers 5 nests them in the processor's file, and gave them their own before."""
    nested, own = folder / PROCESSOR, folder / IMAGE_PROCESSOR
    if nested.exists() and (outer := Section.beside(nested.name, read_json(nested))).has("image_processor"):
        return nested.name, outer.section("image_processor")
    published = {"min_pixels": 64 * side**2, "max_pixels": 16384 * side**2, "image_mean": 0.5, "image_std": 0.5}
    return own.name, Section.beside(own.name, read_json(own) if own.exists() else published)


def _levels(name: str, c: Section) -> Floats:
    """`[channels, 256]`: what each value of a byte becomes."""

    def by_channel(key: str, default: tuple[float, ...]) -> Floats:
        given = (c.number(key),) if c.has(key) and not c.is_list(key) else c.numbers(key, default=default)
        if len(given) not in (1, CHANNELS):
            raise CheckpointError(
                f"{key} in {name} has {len(given)} entries. Give one for each of red, green and blue."
            )
        return np.array(given, np.float32)[:, None]

    scale = c.number("rescale_factor", default=1 / 255) if c.flag("do_rescale", default=True) else 1.0
    with np.errstate(all="ignore"):
        levels = np.tile(np.arange(256) * scale, (CHANNELS, 1)).astype(np.float32)
        if c.flag("do_normalize", default=True):
            levels = (levels - by_channel("image_mean", _CLIP_MEAN)) / by_channel("image_std", _CLIP_STD)
    if not np.isfinite(levels).all():
        raise CheckpointError(f"{name} makes pixels infinite. Correct its image_std or rescale_factor.")
    return levels
