"""GGUF files from llama.cpp's own converter and quantiser, which `make gguf-tools` installs under .peers.

It needs only the standard library, so any peer's environment can import it.
"""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
STORE = ROOT / ".peers" / "gguf"
CONVERTER = ROOT / ".peers" / "llama.cpp"

_DRIVERS = Path(__file__).with_name("drivers")
_CONVERTER_PYTHON = ROOT / ".venv" / "bin" / "python"  # it needs PyTorch and transformers, and brings its own `gguf`
_QUANTIZER_PYTHON = ROOT / ".peers" / "llama" / "bin" / "python"


def gguf_file(folder: Path, store: Path, weights: str) -> Path:
    """The model in `folder` as `store`/`weights`.gguf, such as BF16 or Q4_K_M. It is made on first use."""
    path = store / f"{weights}.gguf"
    if not path.exists():
        store.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if weights == "BF16":
            convert([[str(folder), "--outtype", "bf16", "--outfile", str(partial)]])
        else:
            quantize([(gguf_file(folder, store, "BF16"), partial, weights)])
        partial.rename(path)
    return path


def convert(command_lines: Sequence[Sequence[str | Path]]) -> None:
    """Run convert_hf_to_gguf.py with each list of arguments. A folder without a tokenizer gets no vocabulary."""
    if not CONVERTER.exists():
        raise FileNotFoundError(f"{CONVERTER} does not exist. Run `make gguf-tools`.")
    _run([_CONVERTER_PYTHON, "-P", _DRIVERS / "gguf_converter.py", CONVERTER], command_lines)


def quantize(jobs: Sequence[tuple[Path, Path, str]]) -> None:
    """Each job is a source, a target and a mix of types as llama-quantize names it."""
    _run([_QUANTIZER_PYTHON, "-P", _DRIVERS / "gguf_quantizer.py"], jobs)


def _run(command: Sequence[str | Path], jobs: object) -> None:
    """One process does all jobs, since the imports take longer than a small model does."""
    result = subprocess.run(command, input=json.dumps(jobs, default=str), capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[2]} failed:\n{result.stderr[-4000:]}")
