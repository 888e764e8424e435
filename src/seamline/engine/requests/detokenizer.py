"""Turns tokens into text as they come. Streamed and whole texts are both made here, so they cannot differ."""

import codecs
from collections.abc import Callable, Sequence


class Detokenizer:
    """`text` only grows. It never ends inside a character, nor with what may yet become a stop string."""

    def __init__(self, piece: Callable[[int], bytes], stops: Sequence[str] = (), *, keep_stop: bool = False) -> None:
        self.text = ""
        self._piece = piece
        self._stops = stops
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, token: int) -> str | None:
        """Returns the stop string that this token completes, if any. The text is then final."""
        fresh = self._held + self._decoder.decode(self._piece(token))
        # The stop that ends first wins, so that the outcome does not depend on how the text was cut into tokens.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := fresh.find(stop)) >= 0]
        if matches:
            end, start, stop = min(matches)
            self.text += fresh[: end if self._keep_stop else start]
            self._held = ""
            self._decoder.reset()
            return stop
        safe = min((_start_of_partial(fresh, stop) for stop in self._stops), default=len(fresh))
        self.text += fresh[:safe]
        self._held = fresh[safe:]
        return None

    def finish(self) -> None:
        """Release what was held back. A character that was cut short becomes U+FFFD."""
        self.text += self._held + self._decoder.decode(b"", final=True)
        self._held = ""


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that `stop` could continue; the length of `text` if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
