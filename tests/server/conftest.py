import pytest

from tests.server import puppet
from tests.server.in_process import client_of, engine_of
from tests.server.served import Served


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:tests.server.served")  # OpenAI's old route


@pytest.fixture(scope="package")
def model(tiny, tmp_path_factory):
    return puppet.write(tiny("llama"), tmp_path_factory.mktemp("puppet"))


@pytest.fixture(scope="package")
def server(model):
    """Two rank processes. In exact mode, what else is in a batch cannot change a result."""
    with Served(model, "--tp-size", 2, "--exact", "--served-model-name", "puppet", "--max-total-tokens", 1 << 16) as up:
        yield up
        assert "Traceback" not in up.log


@pytest.fixture(scope="package")
def engine(model):
    with engine_of(model) as started:
        yield started


@pytest.fixture(scope="package")
def client(engine):
    with client_of(engine) as entered:
        yield entered


@pytest.fixture(scope="package")
def reference(model):
    """transformers' logprobs after each of these tokens, `[tokens, vocabulary]`."""
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.no_grad()(lambda ids: loaded(torch.tensor([ids])).logits[0].log_softmax(-1))
