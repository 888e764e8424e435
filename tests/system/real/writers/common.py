"""What the writers share. Each runs in its own tool's environment, which has no Seamline.

A case is named SOURCE-WHAT. Its folder gets the tool's checkpoint, and in `dequantized/` the weights that the tool's
own library unpacks from it.
"""

import shutil
import sys
import traceback
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

TEXT = Path(__file__).parents[4] / "benchmarks/sample.txt"


def write_cases(tool, cases, write, dequantize):
    """`write` takes a source, a folder and a case's value, and `dequantize` the folder. Finished cases are kept."""
    root, failed = Path(sys.argv[1]).resolve(), []
    for name in sys.argv[2:] or cases:
        folder = root / tool / name
        result = folder / "dequantized/model.safetensors"
        if result.exists():
            continue
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        try:
            write(root / "sources" / name.partition("-")[0], folder, cases[name])
            weights = {f"{module}.weight": each.detach().contiguous() for module, each in dequantize(folder)}
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        result.parent.mkdir()
        save_file(weights, result)
    sys.exit(f"{tool} failed to write {', '.join(failed)}" if failed else 0)


def calibration(source, count=4, length=64):
    """A few short sequences of token ids, as [count, length]. The checkpoints need to be genuine, not good."""
    ids = AutoTokenizer.from_pretrained(source).encode(TEXT.read_text())
    return torch.tensor(ids[: count * length]).view(count, length)


def modules_in(folder):
    """The stored tensors of each module."""
    modules = defaultdict(dict)
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            module, _, parameter = name.rpartition(".")
            modules[module][parameter] = tensor
    return modules
