"""A prompt's pictures, as the language model meets them: rows of features, places on three axes, and cache keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from seamline.executor.descriptor import Segment


@dataclass(frozen=True, eq=False)
class EncodedImage:
    start: int  # the position of its first placeholder
    grid: tuple[int, int, int]  # its frames, rows and columns of tokens
    features: NDArray[np.float32]  # [tokens, the width of all its features]
    digest: bytes

    @property
    def stop(self) -> int:
        return self.start + prod(self.grid)


class PromptImages:
    def __init__(self, pictures: Sequence[EncodedImage]) -> None:
        self._pictures = pictures
        runs, position, place = [], 0, 0
        for picture in pictures:
            text = picture.start - position
            runs += [place + np.tile(np.arange(text), (3, 1)), place + text + np.indices(picture.grid).reshape(3, -1)]
            position, place = picture.stop, place + text + max(picture.grid)
        self._axes = np.concatenate(runs, axis=1)  # up to the end of the last picture
        self._offset = place - position  # from a later token's position to its place

    def mark(self, keys: list[int]) -> None:
        """Put in place of each placeholder a key that no token and no other picture has."""
        for picture in self._pictures:
            keys[picture.start : picture.stop] = [-1 - int.from_bytes(picture.digest)] * len(picture.features)

    def fill(self, segment: Segment) -> None:
        start, count = segment.start, len(segment.tokens)
        axes = np.tile(np.arange(start, start + count) + self._offset, (3, 1))
        listed = self._axes[:, start : start + count]
        axes[:, : listed.shape[1]] = listed
        segment.axes = axes.tolist()

        if within := [picture for picture in self._pictures if picture.start < start + count and start < picture.stop]:
            given = np.zeros((count, within[0].features.shape[1]), np.float32)
            for picture in within:
                first, stop = max(picture.start, start), min(picture.stop, start + count)
                given[first - start : stop - start] = picture.features[first - picture.start : stop - picture.start]
                segment.tokens[first - start : stop - start] = [-1] * (stop - first)
            segment.input_embeds = given.tobytes()
