"""The tower against transformers', and its promise of equal bits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from seamline.checkpoint.config import Config
from seamline.checkpoint.dummy import DummyTensors
from seamline.checkpoint.tensors import Tensors
from seamline.vision import encoder as encoder_module
from seamline.vision.config import VisionConfig
from seamline.vision.encoder import Encoder
from seamline.vision.processor import Processor
from seamline.vision.sources import Sources
from tests.support.images import noise, processed, reference


def sources_and_encoder(folder, threads=2, check=lambda: None, **sizes):
    config = replace(VisionConfig.of(Config.read(folder)), **sizes)
    tensors = DummyTensors("bfloat16") if sizes else Tensors.open(folder)
    return Sources(config, Processor(folder, config, None), 10**6), Encoder(config, tensors, threads, check)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_features_are_those_of_transformers(vision_model, name):
    sources, encoder = sources_and_encoder(vision_model(name))
    for image in (noise(24, 16), noise(8, 90), noise(131, 97)):  # the last has three tiles
        inputs = processed([image])
        with torch.no_grad():
            theirs = reference(vision_model(name)).model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
        expected = torch.cat([theirs.pooler_output, *getattr(theirs, "deepstack_features", ())], dim=1)
        np.testing.assert_allclose(encoder.encode(sources.of(image)).features, expected, rtol=0, atol=1e-5)


def test_bits_depend_neither_on_threads_nor_on_other_images(vision_model):
    """At these widths PyTorch's own threads would cut a matmul's sums, and leave GELU ragged ends."""
    sizes = {"depth": 1, "hidden_size": 288, "intermediate_size": 4304, "num_heads": 4, "deepstack_blocks": (0,)}
    images = [noise(24, 16), noise(56, 56), noise(88, 56)]
    before, answers = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            sources, encoder = sources_and_encoder(vision_model(), threads, **sizes)
            with ThreadPoolExecutor(threads) as callers:
                answers.append(
                    [each.features.tobytes() for each in callers.map(encoder.encode, map(sources.of, images))]
                )
            with ThreadPoolExecutor() as newcomer:
                assert newcomer.submit(torch.get_num_threads).result() == threads
    finally:
        torch.set_num_threads(before)
    assert answers[0] == answers[1] == answers[2]


def test_the_latest_features_are_cached_within_a_budget(vision_model, monkeypatch):
    sources, encoder = sources_and_encoder(vision_model())
    first, second, third = (sources.of(noise(16, 16, seed)) for seed in range(3))
    kept = encoder.encode(first)
    monkeypatch.setattr(encoder_module, "CACHE_BYTES", 2 * kept.features.nbytes)
    dropped = encoder.encode(second)
    assert encoder.encode(first) is kept
    encoder.encode(third)
    assert encoder.encode(first) is kept
    assert encoder.encode(second) is not dropped


def test_an_engine_that_stops_ends_the_work_on_every_image(vision_model):
    stopped, decoded = threading.Event(), []

    def check():
        if stopped.is_set():
            raise TimeoutError

    def decode_and_stop():
        stopped.set()
        decoded.append(source.patches())
        return decoded[-1]

    sources, encoder = sources_and_encoder(vision_model(), check=check)
    source = sources.of(noise(16, 16))
    for _ in ("under way", "waiting"):
        with pytest.raises(TimeoutError):
            encoder.encode(replace(source, patches=decode_and_stop))
    assert len(decoded) == 1
