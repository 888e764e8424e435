"""Compiles a grammar once in a process of its own, since llguidance bounds neither its recursion nor its time.

A chain of a few thousand `$ref`s overflows its stack, which no handler survives. So the trial has a small part of the
stack that the real compilation gets. Run as a script, this file reads a list of grammars and prints the first fault.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 3
STACK_BYTES = 1 << 20
LIMITS = LLParserLimits(verbose_errors=False)  # its defaults bound the work of each mask
DRAIN_SIGNALS = {signal.SIGINT, signal.SIGTERM}  # a service manager sends them to every process, and we must finish


class Fault(NamedTuple):
    source_index: int | None  # None if the trial was killed
    cause: str


def first_fault(sources: Sequence[str]) -> Fault | None:
    """The first of these grammars that llguidance cannot use."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, DRAIN_SIGNALS)  # the child inherits this
    try:
        trial = subprocess.Popen(
            [sys.executable, "-P", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": str(Path(llguidance.__file__).parents[1])},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    printed, _ = trial.communicate(json.dumps(sources).encode())
    ended_by_signal = trial.returncode < 0
    if ended_by_signal and -trial.returncode != signal.SIGKILL:  # SIGKILL comes from outside, as for lack of memory
        return Fault(None, f"it nests too deeply, or takes over {CPU_SECONDS} seconds to compile")
    if trial.returncode:
        raise subprocess.CalledProcessError(trial.returncode, trial.args)
    return Fault(*json.loads(printed)) if printed else None


def _compile(sources: list[str]) -> None:
    for index, source in enumerate(sources):
        failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
        if failed:
            print(json.dumps([index, messages[0]]))
            return
        LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=LIMITS).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))  # SIGXCPU, and only then SIGKILL
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile, args=[json.load(sys.stdin)]).start()
