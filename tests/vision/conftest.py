import functools

import pytest

from tests.support.images import with_processor


@pytest.fixture(scope="package")
def vision_model(tiny, tmp_path_factory):
    """`vision_model(name)` is a tiny checkpoint with a tokenizer and a processor."""
    root = tmp_path_factory.mktemp("vision_model")
    copy = functools.cache(lambda name: with_processor(tiny(name), root))
    return lambda name="qwen3_vl": copy(name)
