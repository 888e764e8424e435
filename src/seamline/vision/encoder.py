"""Runs the tower on one image at a time, and keeps its latest results."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.tensors import Piece, Tensors
from seamline.errors import InputError
from seamline.vision.config import PREFIX, VisionConfig
from seamline.vision.processor import Floats
from seamline.vision.sources import Source
from seamline.vision.thread_pool import SerialThreadPool
from seamline.vision.tower import Tower

KEPT_BYTES = 512 << 20  # a chat sends its images again with every turn


@dataclass(frozen=True)
class Encoded:
    features: Floats  # read-only, since requests share them
    rows: int
    columns: int


class Encoder:
    def __init__(
        self, spec: VisionConfig, tensors: Tensors | DummyTensors, threads: int, check: Callable[[], None]
    ) -> None:
        shapes = spec.shapes
        self._tower = Tower(
            spec, lambda name: tensors.read(Piece.whole(PREFIX + name, *shapes[name])), SerialThreadPool(threads, check)
        )
        self._check = check
        self._working = threading.Lock()  # images take turns, so that many at once need the memory of one
        self._keeping = threading.Lock()
        self._kept: OrderedDict[bytes, Encoded] = OrderedDict()

    def encode(self, source: Source) -> Encoded:
        if kept := self._recall(source.digest):
            return kept
        with self._working:
            return self._recall(source.digest) or self._keep(source.digest, self._compute(source))

    def _compute(self, source: Source) -> Encoded:
        self._check()  # it may have waited long for its turn
        patches = source.patches()
        if patches.rows * patches.columns != source.tokens:
            raise InputError("Its pixels are not of the size that its header gives. Save it again.")
        features = self._tower.features(patches)
        if not np.isfinite(features).all():
            raise InputError("Its features are not finite. Check its values, and the weights of the vision tower.")
        features.flags.writeable = False
        return Encoded(features, patches.rows, patches.columns)

    def _recall(self, digest: bytes) -> Encoded | None:
        with self._keeping:
            if digest in self._kept:
                self._kept.move_to_end(digest)
            return self._kept.get(digest)

    def _keep(self, digest: bytes, encoded: Encoded) -> Encoded:
        """The latest is kept whatever its size."""
        with self._keeping:
            self._kept[digest] = encoded
            excess = sum(each.features.nbytes for each in self._kept.values()) - KEPT_BYTES
            while excess > 0 and len(self._kept) > 1:
                excess -= self._kept.popitem(last=False)[1].features.nbytes
        return encoded
