"""A script for llama.cpp's own environment. For each line with a GGUF's path and texts, it prints their tokens."""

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


if __name__ == "__main__":
    llama.llama_log_set(_silence, None)
    llama.llama_backend_init()
    for line in sys.stdin:
        print(json.dumps(describe(*json.loads(line))), flush=True)
