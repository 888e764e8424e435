"""The models and files that the manual names. A folder wins over a hub id of its name, so no command has to change."""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from seamline.checkpoint.locate import locate
from tests.advice.models import DEEPSEEK_V3
from tests.engine import byte_model
from tests.support.drafts import eagle3_for
from tests.support.gguf_checkpoints import as_gguf
from tests.support.gguf_vocabularies import byte_level_metadata
from tests.support.images import noise, with_processor

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL_GGUF = "bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M"
PROMPTS = [{"prompt": "The capital of France is"}, {"messages": [{"role": "user", "content": "Hello"}]}]


def write(root, tiny, published):
    """With `published`, MODEL is SmolLM2, and both small models come from the hub. Large ones are always made up."""
    torch.manual_seed(0)
    model = root / "MODEL"
    if published:
        model.symlink_to(locate(SMOL, weights=True))
    else:
        _tiny_chat_model(model)
        for name in (SMOL, GRANITE):
            shutil.copytree(model, root / name)

    _tiny_gguf(root / SMOL_GGUF)

    config = json.loads((model / "config.json").read_text())
    _draft(model, config["vocab_size"], root / "DRAFT")
    for name in ("sql-adapter", "owner/chat-adapter"):
        lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(root / name)

    with_processor(tiny("qwen3_vl"), root / "Qwen").rename(root / "Qwen/Qwen3-VL-2B-Instruct")
    (deepseek := root / "deepseek-ai/DeepSeek-V3").mkdir(parents=True)
    (deepseek / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    for name in ("cat.jpg", "cat.png"):
        noise(64, 48).save(root / name)
    (root / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in PROMPTS))
    return root


def _tiny_chat_model(folder):
    byte_model.write(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 4}
    ids = {"vocab_size": byte_model.VOCABULARY, "bos_token_id": byte_model.BOS, "eos_token_id": byte_model.EOS}
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **ids)).save_pretrained(folder)


def _tiny_gguf(path):
    """A file wins over a hub id too, and is known as a GGUF by its first bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        _tiny_chat_model(source)
        description = (source / "tokenizer.json").read_text()
        padding = byte_model.VOCABULARY - byte_model.END_OF_TURN - 1
        vocabulary = byte_level_metadata(description, "smollm", padding=padding)
        vocabulary |= {"tokenizer.ggml.merges": ["a b"], "tokenizer.chat_template": byte_model.TEMPLATE}
        vocabulary["tokenizer.ggml.tokens"][-1] = "ab"  # a GGUF must have a merge
        path.parent.mkdir()
        shutil.move(as_gguf(source, Path(scratch), metadata=vocabulary)[0], path)


def _draft(model, vocabulary, folder):
    """A random EAGLE-3 draft, widened from the tiny families' vocabulary to the model's."""
    shutil.move(eagle3_for(model), folder)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    tensors["t2d"] = torch.nn.functional.pad(tensors["t2d"], (0, vocabulary - config["vocab_size"]))
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
