"""A script for llama.cpp's own environment. Each line of input names a function here, and its arguments."""

import ctypes
import json
import sys

import llama_cpp as llama

_BUFFER_BYTES = 1 << 16


@llama.llama_log_callback
def _silence(level, text, data):
    pass


def tokenize(vocabulary, text, add_special):
    data = text.encode()
    ids = (llama.llama_token * (4 * len(data) + 8))()
    count = llama.llama_tokenize(vocabulary, data, len(data), ids, len(ids), add_special, True)
    return ids[:count]


def describe(path, texts):
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    model = llama.llama_model_load_from_file(path.encode(), settings)
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    vocabulary = llama.llama_model_get_vocab(model)
    tokens = range(llama.llama_vocab_n_tokens(vocabulary))
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)

    def piece(token, show_special):
        length = llama.llama_token_to_piece(vocabulary, token, buffer, _BUFFER_BYTES, 0, show_special)
        return buffer[:length].hex()

    description = {
        "ids": [tokenize(vocabulary, text, False) for text in texts],
        "surrounded": tokenize(vocabulary, texts[0], True),
        "pieces": [piece(token, True) for token in tokens],
        "hidden": [token for token in tokens if not piece(token, False)],
        "end_ids": [token for token in tokens if llama.llama_vocab_is_eog(vocabulary, token)],
    }
    llama.llama_model_free(model)
    return description


def render(template_name, messages, add_generation_prompt):
    chat = (llama.llama_chat_message * len(messages))()
    encoded = [(message["role"].encode(), message["content"].encode()) for message in messages]
    for entry, (role, content) in zip(chat, encoded, strict=True):
        entry.role, entry.content = role, content
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    arguments = (template_name.encode(), chat, len(chat), add_generation_prompt, buffer, _BUFFER_BYTES)
    length = llama.llama_chat_apply_template(*arguments)
    if length < 0:
        raise RuntimeError(f"llama.cpp has no template {template_name}")
    return buffer[:length].decode()


if __name__ == "__main__":
    llama.llama_log_set(_silence, None)
    llama.llama_backend_init()
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps({"describe": describe, "render": render}[function](*arguments)), flush=True)
