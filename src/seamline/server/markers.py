"""Finds markers such as `</think>` in text that arrives piece by piece."""

from collections.abc import Sequence


def split_at_marker(text: str, markers: Sequence[str], *, final: bool) -> tuple[str, str, bool]:
    """The text before the first marker, the rest, and whether there is a marker.

    Without one, the rest is what must be held back: an ending that may yet become a marker. Space before a marker
    belongs to the rest too, so that the outcome does not depend on how the text was cut into pieces.
    """
    starts = [text.find(marker) for marker in markers if marker in text]
    if not starts and final:
        return text, "", False
    start = min(starts) if starts else _start_of_partial_marker(text, markers)
    before = text[:start].rstrip()
    return before, text[len(before) :], bool(starts)


def _start_of_partial_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` begins that a marker could continue; its length if there is none."""
    longest = max(map(len, markers))
    for start in range(max(len(text) - longest, 0), len(text)):
        ending = text[start:]
        if any(marker.startswith(ending) for marker in markers):
            return start
    return len(text)
