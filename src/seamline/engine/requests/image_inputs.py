"""Turns a prompt's images into pictures, before the prompt is queued. Whatever can be refused cheaply is, first."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline import values
from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.tensors import Tensors
from seamline.engine.preparation.cores import Machine
from seamline.engine.preparation.deployment import Deployment
from seamline.engine.requests.prompt_images import EncodedImage
from seamline.errors import CheckpointError, InputError
from seamline.vision.config import PREFIX, VisionConfig

if TYPE_CHECKING:
    from seamline.vision.encoder import Encoder

_SEEING = "Qwen3-VL, Qwen3-VL-MoE or Qwen3.5"


@dataclass(frozen=True)
class MeasuredImages:
    """A prompt whose images have been measured. The costly part is still to come."""

    tokens: list[int]  # with a placeholder for each row of features
    feature_bytes: int
    encode: Callable[[], list[EncodedImage]]


class ImageInputs:
    """A model that takes no images still gets one, whose `require` says why."""

    def __init__(self, deployment: Deployment, check: Callable[[], None]) -> None:
        """Checks the tower's tensors and its processor's settings. Only the first image, or `warm_up`, loads it."""
        self._check = check  # raises once the engine has stopped, to end a long image early
        self._threads = deployment.job.settings.threads or Machine.detect().usable
        self._loading = threading.Lock()
        self._tensors: Tensors | DummyTensors | None = None  # until they are loaded
        self._encoder: Encoder | None = None
        self._row_bytes = 4 * deployment.decoder.hidden * deployment.decoder.features
        try:
            self._lack = self._open(deployment)
        except CheckpointError as error:  # which is no reason to refuse text
            deployment.job.stamps.check()
            self._lack = f"This model's vision tower cannot run ({str(error).rstrip('.')})"
            logging.getLogger("seamline").warning("%s, so it takes no images.", self._lack)

    def _open(self, deployment: Deployment) -> str | None:
        """Returns why it takes no images, if so."""
        config, folder, settings = deployment.config, deployment.folder, deployment.job.settings
        if (spec := VisionConfig.of(config)) is None:
            if config.has("vision_config"):
                return f"Seamline does not run the vision tower of {config.architecture}"
            return f"This {config.architecture} model reads only text"
        self._spec = spec
        if settings.load_format == "dummy":
            self._tensors = DummyTensors(config.dtype)
        else:
            tensors = Tensors.open(folder, config=config)
            if not any(name.startswith(PREFIX) for name in tensors.names):
                return f"{folder} was saved without its vision tower"
            shapes = {PREFIX + name: shape for name, shape in spec.shapes.items()}
            tensors.verify(shapes, lambda _: True)
            tensors.keep_open(shapes)
            self._tensors = tensors
        from seamline.vision.processor import Processor  # only here, so that a text model runs without Pillow
        from seamline.vision.sources import Sources

        self._sources = Sources(spec, Processor(folder, spec, settings.max_image_tokens), settings.max_image_pixels)
        return None

    @property
    def usable(self) -> bool:
        return self._lack is None

    def require(self) -> None:
        if self._lack:
            raise InputError(f"{self._lack}, so it takes no images. Leave them out, or use {_SEEING}.")

    def warm_up(self) -> None:
        if self.usable:
            self._loaded()

    def see(self, tokens: list[int], images: list[object], most_tokens: int) -> MeasuredImages:
        """The prompt with a placeholder for each token of each image. It may come so, or with one for each image."""
        self.require()
        sources = []
        for index, image in enumerate(images):
            with values.error_prefix(f"Image {index}"):
                sources.append(self._sources.of(image))
        counts = [source.tokens for source in sources]
        tokens, starts = _expanded(tokens, self._spec.placeholder, counts, most_tokens)

        def encode() -> list[EncodedImage]:
            pictures = []
            for index, (start, source) in enumerate(zip(starts, sources, strict=True)):
                with values.error_prefix(f"Image {index}"):
                    encoded = self._loaded().encode(source)
                pictures.append(
                    EncodedImage(start, (1, encoded.rows, encoded.columns), encoded.features, source.digest)
                )
            return pictures

        return MeasuredImages(tokens, sum(counts) * self._row_bytes, encode)

    def _loaded(self) -> "Encoder":
        from seamline.vision.encoder import Encoder  # only here, since it imports PyTorch

        with self._loading:
            if self._tensors is not None:
                self._encoder = Encoder(self._spec, self._tensors, self._threads, self._check)
                self._tensors = None  # which closes their files
            assert self._encoder
            return self._encoder


def _expanded(tokens: list[int], placeholder: int, counts: list[int], most_tokens: int) -> tuple[list[int], list[int]]:
    """The whole prompt, and where each image starts in it."""
    places = [position for position, token in enumerate(tokens) if token == placeholder]
    if len(places) not in (len(counts), sum(counts)):
        raise InputError(
            f"The prompt has {len(places)} image placeholders (token {placeholder}) for {len(counts)} images. "
            "Write <|vision_start|><|image_pad|><|vision_end|> where each image belongs, "
            f"or give all {sum(counts)} placeholders that they expand to."
        )
    if (length := len(tokens) - len(places) + sum(counts)) > most_tokens:
        raise InputError(
            f"The prompt comes to {length} tokens, of which its images take {sum(counts)}, and only {most_tokens} fit. "
            "Send fewer or smaller images, lower --max-image-tokens, or raise --context-length and --max-total-tokens."
        )
    whole: list[int] = []
    starts, position, used = [], 0, 0
    for index, count in enumerate(counts):
        given, first = 1 if len(places) == len(counts) else count, places[used]
        if places[used + given - 1] != first + given - 1:
            raise InputError(f"Image {index} takes {count} placeholders in a row. Give them so, or give it just one.")
        whole += tokens[position:first]
        starts.append(len(whole))
        whole += [placeholder] * count
        position, used = first + given, used + given
    return whole + tokens[position:], starts
