"""The command line of `check` and `compile`. Triton interprets or compiles for a whole process, so each has its own."""

import argparse
import re
import time
from collections.abc import Callable, Iterator

Check = Callable[[], list[str] | None]  # it raises, or returns any lines to print
Checks = Iterator[tuple[str, Check]]


def main(description: str, *groups: Callable[[str], Checks]) -> int:
    named = {group.__name__: group for group in groups}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=named)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a regular expression that a check's group and name must match")
    arguments = parser.parse_args()
    checks = [
        (f"{group} {name}", check) for group in arguments.groups for name, check in named[group](arguments.device)
    ]
    passed = [_passes(name, check) for name, check in checks if re.search(arguments.only, name)]
    print(f"{sum(passed)} of {len(passed)} checks passed.")
    return 0 if passed and all(passed) else 1


def _passes(name: str, check: Check) -> bool:
    start = time.process_time()
    try:
        lines = check() or []
    except Exception as error:
        while error.__cause__:  # Triton wraps an error once for each function on the way
            error = error.__cause__
        print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
        return False
    print(f"ok {name} ({time.process_time() - start:.1f} s)", *lines, sep="\n  ", flush=True)
    return True
