"""Runs llama.cpp's converter, from the folder that the argument names, on each command line of a JSON list on stdin."""

import importlib
import json
import logging
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    logging.basicConfig(level=logging.WARNING)
    converter: Any = importlib.import_module("convert_hf_to_gguf")
    model_class_of = converter.get_model_class

    def with_optional_vocabulary(*args: Any, **options: Any) -> Any:
        model_class = model_class_of(*args, **options)
        if not any(Path(sys.argv[1]).glob("tokenizer*")):
            no_vocabulary = {"model_arch": model_class.model_arch, "set_vocab": _write_no_vocabulary}
            return type(model_class.__name__, (model_class,), no_vocabulary)
        return model_class

    converter.get_model_class = with_optional_vocabulary
    for arguments in json.load(sys.stdin):
        sys.argv[1:] = arguments
        print("Converting", *arguments, file=sys.stderr)
        converter.main()


def _write_no_vocabulary(model: Any) -> None:
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


if __name__ == "__main__":
    main()
