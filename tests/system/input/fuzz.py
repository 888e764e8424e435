"""Feed damaged files, requests and messages to what reads them. Each must be read, or refused with an InputError.

Any other exception is a fault, and so is a case that outruns its CPU time or the cap on memory. A case is a function of
its target and its seed. A crash in native code ends the run; --verbose then shows which case it was.
"""

import argparse
import faulthandler
import logging
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil
import torch

from seamline.errors import InputError
from tests.system.input import file_targets, gguf_targets, request_targets

TARGETS = {
    target.__name__: target for target in (*file_targets.TARGETS, *gguf_targets.TARGETS, *request_targets.TARGETS)
}
SPARE_BYTES = 3 << 30  # of address space, beyond what the imports have mapped
CASE_SECONDS = 20  # of CPU time, so that a busy machine makes no fault
STUCK_SECONDS = 300  # for native code and deadlocks, which no signal handler interrupts


class Hang(BaseException):
    """Not an Exception, which the code under test might catch."""


def hang(*_):
    raise Hang(f"more than {CASE_SECONDS} s")


def run_case(target, seed):
    """Returns "read", "refused", or the traceback of a fault."""
    faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        with tempfile.TemporaryDirectory(prefix="seamline-fuzz-") as folder:
            target(random.Random(seed), Path(folder))
    except InputError:
        return "refused"
    except KeyboardInterrupt:
        raise
    except BaseException:
        return traceback.format_exc(limit=-4)[-2000:]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    return "read"


def set_limits():
    faulthandler.enable()
    signal.signal(signal.SIGPROF, hang)
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=float, help="CPU time in all, shared evenly, in place of a count")
    parser.add_argument("--cases", type=int, default=1, help="for each target (default: 1)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--verbose", action="store_true", help="name each case before it runs")
    args = parser.parse_args()
    names, faults = args.targets or list(TARGETS), 0
    logging.disable()
    torch.set_num_threads(1)
    set_limits()
    for name in names:
        counts, seen, seed = Counter(), set(), args.first
        deadline = time.process_time() + (args.seconds or 0) / len(names)
        while time.process_time() < deadline if args.seconds else counts.total() < args.cases:
            if args.verbose:
                print(name, seed, file=sys.stderr, flush=True)
            if (outcome := run_case(TARGETS[name], seed)) not in ("read", "refused"):
                if (place := outcome.rpartition('File "')[2].partition("\n")[0]) not in seen:
                    print(f"Fault in `{name} --first {seed}`:\n{outcome}", flush=True)
                seen.add(place)
                outcome = "faults"
            counts[outcome] += 1
            seed += 1
        print(f"{name}: {counts['read']} read, {counts['refused']} refused, {counts['faults']} faults", flush=True)
        faults += counts["faults"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
