import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from examples.adapters import ANSWERS, completions
from tests.engine import byte_model


def test_each_adapter_that_the_example_trains_gives_its_own_answer(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    byte_model.write(tmp_path)
    config = LlamaConfig(vocab_size=byte_model.VOCABULARY, eos_token_id=byte_model.EOS, initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    texts = completions(str(tmp_path), steps=40)
    assert texts.pop(None) not in ANSWERS.values()
    assert texts == ANSWERS
