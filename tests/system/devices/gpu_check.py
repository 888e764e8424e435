"""Does all the work that needs a GPU, on one GPU, within ten minutes. It installs nothing and uses no network.

The checks run side by side, since most of their time goes to Triton's compiler. Then each benchmark runs alone.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[3]
CHECK_SECONDS, ALL_SECONDS = 300, 580
MAX_AT_ONCE = 16  # each takes a context on the GPU

# What a machine with only PyTorch, Triton, safetensors and transformers lacks. No part may import it.
ABSENT = (
    *("seamline._native", "msgspec", "llguidance", "pytest", "peft", "psutil", "PIL"),
    *("fastapi", "starlette", "uvicorn", "uvloop", "pydantic", "prometheus_client"),
)
WITHOUT_THEM = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"

TRITON, OURS, BENCHMARK = "tests.kernels.triton.check", "tests.system.devices.checks", "benchmarks.gpu"
KERNEL_SHARES = ("attend", "exact", "experts", "matmul-b", "matmul-f", "select")  # how the names of many cases begin
MODEL_SHARES = ("llama", "qwen3_moe", "deepseek_v3", "nemotron_h", "qwen3_5")
REHEARSED_KERNELS = "^kernels (add_norm|route|experts-bfloat16|attend-bfloat16-64)"


def parts(rehearse: bool) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The checks and the benchmarks, by name: a module, then its arguments."""
    if rehearse:
        checks = {
            "kernels": [TRITON, "kernels", "--only", REHEARSED_KERNELS],
            "models": [TRITON, "models", "--only", "llama"],
        }
    else:
        shares = {share: share for share in KERNEL_SHARES} | {"others": f"(?!{'|'.join(KERNEL_SHARES)})"}
        kernels = [TRITON, "kernels", "rows", "--only"]
        checks = {f"kernels {name}": [*kernels, rf"^\w+ {start}"] for name, start in shares.items()}
        checks |= {f"models {name}": [TRITON, "models", "exact", "--only", rf"^\w+ {name}"] for name in MODEL_SHARES}
    checks |= {group: [OURS, group] for group in ("exact", "ranks", "graphs", "reference", "collectives")}
    device = ["--device", "cpu" if rehearse else "cuda"]
    benchmarks = {model: [BENCHMARK, model, *["--rehearse"] * rehearse] for model in ("llama-3.1-8b", "qwen3-30b-a3b")}
    return {name: [*part, *device] for name, part in checks.items()}, benchmarks


def run(name: str, part: list[str], deadline: float, environment: dict[str, str]) -> bool:
    module, *arguments = part
    script = f"{WITHOUT_THEM}; import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    began = time.monotonic()
    command = [sys.executable, "-u", "-c", script, *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            output, _ = child.communicate(timeout=max(0, deadline - began))
            verdict = "FAILED" if child.returncode else "passed"
        except subprocess.TimeoutExpired:
            child.kill()
            output, verdict = child.communicate()[0], "RAN OUT OF TIME"
    told = [f"    {line}" for line in output.splitlines() if not line.startswith("ok ")]
    print("\n".join([f"{name}: {verdict} after {time.monotonic() - began:.0f} s", *told]), flush=True)
    return verdict == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the parts whose names begin so")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes on the CPU, with no limit on time")
    options, began = parser.parse_args(), time.monotonic()
    checks, benchmarks = parts(options.rehearse)
    chosen = [name for name in checks | benchmarks if name.startswith(tuple(options.names or [""]))]
    if not chosen:
        parser.error(f"no such part. There are: {', '.join(checks | benchmarks)}")
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.rehearse and subprocess.run(probe).returncode:
        parser.exit(1, "PyTorch finds no GPU here. `make gpu-rehearsal` runs the same parts on the CPU.\n")

    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": path,
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": str(int(options.rehearse)),
    }
    patience = 100 if options.rehearse else 1
    check = partial(run, deadline=began + patience * CHECK_SECONDS, environment=environment | {"OMP_NUM_THREADS": "1"})
    with ThreadPoolExecutor(min(MAX_AT_ONCE, len(os.sched_getaffinity(0)))) as pool:
        passed = list(pool.map(lambda name: check(name, checks[name]), [name for name in chosen if name in checks]))
    deadline = began + patience * ALL_SECONDS
    passed += [run(name, benchmarks[name], deadline, environment) for name in chosen if name in benchmarks]
    print(f"{sum(passed)} of {len(passed)} parts passed in {time.monotonic() - began:.0f} s.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
