"""Compiles a grammar once in a process of its own, since llguidance bounds neither its recursion nor its time.

A chain of a few thousand `$ref`s overflows its stack, which no handler survives. So the trial has a small part of the
stack that the real compilation gets. Run as a script, this file reads a grammar and prints its fault, if it has one.
"""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 3
STACK_BYTES = 1 << 20
LIMITS = LLParserLimits(verbose_errors=False)  # its defaults bound the work of each mask


def fault_of(source: str) -> str:
    """Why llguidance cannot use a grammar, or nothing."""
    trial = subprocess.run(
        [sys.executable, "-P", "-S", __file__],
        input=source.encode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": str(Path(llguidance.__file__).parents[1])},
        check=False,
    )
    if trial.returncode < 0:
        return f"it nests too deeply, or takes over {CPU_SECONDS} seconds to compile"
    trial.check_returncode()
    return trial.stdout.decode()


def _compile(source: str) -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    if failed:
        sys.stdout.buffer.write(messages[0].encode())
    else:
        LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=LIMITS).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
