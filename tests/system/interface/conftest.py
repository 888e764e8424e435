import pytest

from tests.server import puppet


@pytest.fixture(scope="package")
def talking(tiny, tmp_path_factory):
    """A model with a tokenizer and a chat template. Its generation config asks for the likeliest token."""
    return puppet.write(tiny("llama"), tmp_path_factory.mktemp("talking"), top_k=1)
