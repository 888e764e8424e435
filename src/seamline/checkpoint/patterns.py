"""Regular expressions that come from a file. Python's own `re` can backtrack on one for years, with no way to stop."""

import math
import re

import regex  # type: ignore[import-untyped]

from seamline.checkpoint.files import brief
from seamline.errors import CheckpointError

MOST_SECONDS = 1.0  # of CPU time for one name, where a sound pattern takes microseconds
MOST_REPEATS = 10_000  # counted repeats are written out as they are compiled, and nested ones multiply


class Pattern:
    def __init__(self, text: str, source: str) -> None:
        """`source` opens a message about it."""
        self._named = f"{source} {brief(text)}"
        try:
            if math.prod(max(int(count), 1) for count in re.findall(r"\{\s*(\d+)", text)) > MOST_REPEATS:
                raise ValueError(f"it repeats more than {MOST_REPEATS:,} times")
            self._compiled = regex.compile(text)
        except Exception as error:  # its parser raises several kinds beside its own
            raise CheckpointError(f"{source} is not a regular expression: {error}. Correct {brief(text)}.") from None

    def starts(self, name: str) -> bool:
        """Whether it matches at the start of `name`."""
        try:
            return bool(self._compiled.match(name, timeout=MOST_SECONDS))
        except (TimeoutError, MemoryError):
            raise CheckpointError(f"{self._named} takes too long to match {name}. Write it more simply.") from None
