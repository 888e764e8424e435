"""Whatever a caller may give as an image, checked and measured before any work is done on it."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from seamline.errors import InputError
from seamline.vision.config import VisionConfig
from seamline.vision.files import bytes_in, opened, upright_rgb
from seamline.vision.processor import Patches, Processor


@dataclass(frozen=True)
class Source:
    tokens: int
    digest: bytes  # equal digests mean equal patches
    patches: Callable[[], Patches]


class Sources:
    def __init__(self, spec: VisionConfig, processor: Processor, most_pixels: int) -> None:
        self._spec = spec
        self._processor = processor
        self._most_pixels = most_pixels

    def of(self, image: object) -> Source:
        match image:
            case str():
                return self._file(bytes_in(image))
            case bytes() | bytearray() | memoryview():
                return self._file(bytes(image))
            case Image.Image():
                return self._decoded(image)
            case Mapping() if {"pixel_values", "image_grid_thw"} <= image.keys():
                return self._processed(image["pixel_values"], image["image_grid_thw"])
        raise InputError(
            f"It cannot be of the type {type(image).__name__}. Give a file's bytes, a data URL, base64, a PIL image, "
            "or a dict of pixel_values and image_grid_thw."
        )

    def _file(self, data: bytes) -> Source:
        tokens = self._tokens(*opened(data).size)  # turning an image upright leaves its count of tokens alone
        return Source(tokens, _digest("file", data), lambda: self._processor.patches(upright_rgb(opened(data))))

    def _decoded(self, image: Image.Image) -> Source:
        tokens, rgb = self._tokens(*image.size), upright_rgb(image)
        return Source(tokens, _digest(f"RGB {rgb.size}", rgb.tobytes()), lambda: self._processor.patches(rgb))

    def _processed(self, pixel_values: Any, grid_thw: Any) -> Source:
        """The output of transformers' processor for one image."""
        spec = self._spec
        try:
            grid = np.asarray(grid_thw).reshape(-1)
            values = np.array(np.asarray(pixel_values.float() if hasattr(pixel_values, "float") else pixel_values), "f")
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(f"Its values cannot be read ({error}). Give arrays, or tensors on the CPU.") from None
        if grid.dtype.kind not in "iu" or len(grid) != 3 or grid[0] != 1 or min(grid) < 1 or any(grid[1:] % spec.merge):
            raise InputError(
                f"Its image_grid_thw must be 1 and two multiples of {spec.merge}. Give a dict for each still image."
            )
        rows, columns = map(int, grid[1:])
        self._admit(columns * spec.patch, rows * spec.patch)
        if values.shape != (shape := (rows * columns, spec.patch_width)):
            raise InputError(
                f"Its pixel_values have the shape {list(values.shape)}, but image_grid_thw implies {list(shape)}. "
                "Use this model's processor."
            )
        patches = Patches(np.ascontiguousarray(values), rows // spec.merge, columns // spec.merge)
        digest = _digest(f"patches {rows, columns}", patches.values.data)
        return Source(patches.rows * patches.columns, digest, lambda: patches)

    def _tokens(self, width: int, height: int) -> int:
        self._admit(width, height)
        return math.prod(self._processor.grid(width, height))

    def _admit(self, width: int, height: int) -> None:
        if width * height > self._most_pixels:
            raise InputError(
                f"It is {width} by {height} pixels, and the most is {self._most_pixels} in all. "
                "Scale it down, or raise --max-image-pixels."
            )


def _digest(kind: str, data: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(f"{kind}\n".encode())
    digest.update(data)
    return digest.digest()
