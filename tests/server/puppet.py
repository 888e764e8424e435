"""A tiny random Llama with a tokenizer, which a request can make say any of `SCRIPTS`.

The head's rows for the scripts' tokens are zero. So `logit_bias` alone ranks them, and the presence penalty sends each
to the back once it is said. The other rows are random, and make logits worth comparing.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.tiny_checkpoints import build

CONTEXT = 16384
EMOJI = "\N{GRINNING FACE}".encode()
PARIS, ROME = (f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Paris", "Rome"))
SCRIPTS = {
    "emoji by bytes": ["Hi ", *(bytes([byte]) for byte in EMOJI), " there"],
    "emoji by halves": ["Hi ", EMOJI[:2], EMOJI[2:], " there"],
    "stop": ["one ", "two ST", "OP", "PED three", " four"],
    "hermes": [
        *("Let me look.", " \n", "<tool_call>", f"\n{PARIS[:20]}", f"{PARIS[20:]}\n", "</tool_call>"),
        *("\n<tool", f"_call>\n{ROME}", "\n</tool_call>"),
    ],
    "llama3": ["<|python_tag|>", PARIS.replace("arguments", "parameters"), "; ", ROME],
    "granite": ["<|tool_call|>", f"[{PARIS}", f", {ROME}]"],
    "thinks": ["<think>", "\nHmm, ", "so.\n", "</think>", "\n\n", "Paris"],
    "goes on thinking": ["\nHmm, ", "so.\n", "</think>", "\n\n", "Paris"],
}
SPECIAL = ["<s>", "</s>", "<end>", "<|python_tag|>", "<|tool_call|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]  # added, but not special, as in Qwen's
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ 'tools: ' + tools | tojson + '<end>' }}{% endif %}"
    "{% for message in messages %}{{ message.role + ': ' + message.content }}"
    "{% for call in message.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant: {{ '<think>\n' if thinking }}"
    "{{ '<think></think>\n' if enable_thinking is false }}{% endif %}"
)


def _bytes(piece):
    return piece if isinstance(piece, bytes) else piece.encode()


_SAID = [_bytes(piece) for script in SCRIPTS.values() for piece in script]
_ADDED = [tag.encode() for tag in SPECIAL + TAGS]
_PLAIN = [piece for piece in dict.fromkeys([*(bytes([byte]) for byte in range(256)), *_SAID]) if piece not in _ADDED]
IDS = {piece: token for token, piece in enumerate(_PLAIN + _ADDED)}
BOS, EOS, END_OF_TURN = IDS[b"<s>"], IDS[b"</s>"], IDS[b"<end>"]
VOCABULARY = len(IDS)


def say(script, end=EOS):
    """The sampling fields that make the model say a script, or a list of the scripts' pieces, and then `end`."""
    tokens = [*(IDS[_bytes(piece)] for piece in (SCRIPTS[script] if isinstance(script, str) else script)), end]
    bias = {str(token): 100 - place / 10 for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "presence_penalty": 2, "temperature": 0}


def write(tiny_llama, folder, **generation):
    """Its layers are those of the checkpoint in `tiny_llama`."""
    folder.mkdir(parents=True, exist_ok=True)
    letters = bytes_to_unicode()
    tokenizer = Tokenizer(models.BPE({"".join(map(letters.get, piece)): IDS[piece] for piece in _PLAIN}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))

    config = json.loads((tiny_llama / "config.json").read_text())
    embedding, head = torch.randn(2, VOCABULARY, config["hidden_size"], generator=torch.Generator().manual_seed(0))
    head[[*(IDS[piece] for piece in _SAID), EOS, END_OF_TURN]] = 0
    ends = {"model.embed_tokens.weight": embedding.clone(), "lm_head.weight": head / 6}
    save_file(load_file(tiny_llama / "model.safetensors") | ends, folder / "model.safetensors", {"format": "pt"})

    config |= {"vocab_size": VOCABULARY, "tie_word_embeddings": False, "max_position_embeddings": CONTEXT}
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for name, values in {
        "config.json": config | {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None},
        "generation_config.json": {"eos_token_id": [EOS, END_OF_TURN], **generation},
        "tokenizer_config.json": named | {"chat_template": TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(values))
    return folder


@contextmanager
def temporary():
    """The model in a folder that goes away, for scripts that run outside pytest."""
    with tempfile.TemporaryDirectory() as folder:
        yield write(build("llama", Path(folder)), Path(folder, "puppet"))
