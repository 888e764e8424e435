"""Turns tokens into text as they come, and says which part of the text each token wrote.

Whole texts, streamed texts, stop strings and the positions of logprob entries all come from here, so they agree.
"""

import bisect
import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Vocabulary(Protocol):
    def piece(self, token: int, *, is_first: bool = False) -> bytes: ...

    def is_special(self, token: int) -> bool: ...


@dataclass(frozen=True, slots=True)
class TextRules:
    """How one completion's tokens become its text."""

    stops: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    keep_stop: bool = False
    skip_special: bool = True
    unskipped: frozenset[int] = frozenset()  # special tokens that are shown all the same, such as a tool call's tag
    starts_text: bool = False  # as a chat's answer does, where a raw completion continues its prompt

    def hides(self, token: int, vocabulary: Vocabulary) -> bool:
        skipped = self.skip_special and vocabulary.is_special(token) and token not in self.unskipped
        return skipped or (token in self.stop_ids and not self.keep_stop)


class Share(NamedTuple):
    """What one token adds to the text."""

    offset: int  # of the character that holds its first byte
    data: bytes  # nothing if it is skipped, and only a part if a stop string begins inside it
    is_first: bool  # whether nothing came before it in a text that it starts


class Detokenizer:
    """The text only grows. It never ends inside a character, nor with what may yet become a stop string."""

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = rules.starts_text
        self._decoded = 0  # characters so far
        self._certain = 0  # how many of those belong to the text, whatever follows
        self._unread = ""  # the last of them, which `take_text` has not returned
        self._finished = False
        # A stop string may be spelled with skipped tokens, or around them, so it is sought both ways.
        self._shown_stops = _StopFinder(rules.stops)
        self._spelled_stops = _StopFinder(rules.stops)
        self._shares: list[Share] = []
        self._ends: list[int] = []  # for each token, the characters that it and those before it have begun
        self._shares_taken = 0

    def add(self, token: int) -> str | None:
        """Returns the stop string that this token completes, if any. The text is then final."""
        rules, vocabulary = self._rules, self._vocabulary
        hidden = rules.hides(token, vocabulary)
        piece = vocabulary.piece(token, is_first=self._at_start)
        start = self._decoded
        fresh = self._decode(b"" if hidden else piece)
        self._at_start = self._at_start and (hidden or not vocabulary.piece(token))

        if token in rules.stop_ids or not rules.stops:
            self._certain = self._decoded
            return None
        if hidden:
            spelled = piece.decode(errors="replace")
            matches = self._spelled_stops.feed(spelled, [start] * len(spelled), shown=False)
        else:
            places = range(start, self._decoded)
            matches = self._shown_stops.feed(fresh, places) + self._spelled_stops.feed(fresh, places)
        if not matches:
            self._certain = min([self._decoded, *self._shown_stops.held[:1], *self._spelled_stops.held[:1]])
            return None
        # The stop that ends first wins, so that the outcome does not depend on how the text was cut into tokens.
        match = min(matches)
        self._cut(match.end if rules.keep_stop else match.start)
        return match.stop

    def spell(self, token: int, *, is_last: bool = False) -> str:
        """The characters that `token` would complete if it came next. A hidden token is spelled out all the same."""
        piece = self._vocabulary.piece(token, is_first=self._at_start)
        unfinished = self._decoder.getstate()[0]
        if self._rules.hides(token, self._vocabulary):
            return _text(unfinished, is_last) + _text(piece, True)
        return _text(unfinished + piece, is_last)

    def finish(self) -> None:
        """Release what was held back. A character that was cut short becomes U+FFFD."""
        if not self._finished:
            rest = self._decoder.decode(b"", final=True)
            self._unread += rest
            self._decoded = self._certain = self._decoded + len(rest)
            self._finished = True

    def take_text(self) -> str:
        """The text that has become certain since the last call."""
        count = len(self._unread) - (self._decoded - self._certain)
        text, self._unread = self._unread[:count], self._unread[count:]
        return text

    def take_shares(self) -> list[Share]:
        """One for each further token whose part in the text has become certain. In the end, they join to the text."""
        first = self._shares_taken
        self._shares_taken = len(self._shares) if self._finished else bisect.bisect_right(self._ends, self._certain)
        return self._shares[first : self._shares_taken]

    def _decode(self, data: bytes) -> str:
        unfinished = self._decoder.getstate()[0]
        offset = self._decoded + (_characters(unfinished + data[:1]) - 1 if data else 0)
        fresh = self._decoder.decode(data)
        self._unread += fresh
        self._decoded += len(fresh)
        self._shares.append(Share(max(offset, self._shares[-1].offset if self._shares else 0), data, self._at_start))
        self._ends.append(self._decoded + _characters(self._decoder.getstate()[0]))
        return fresh

    def _cut(self, length: int) -> None:
        """End the text after `length` characters, and take what follows out of the tokens' shares."""
        self._certain, self._finished = length, True
        data = b"".join(share.data for share in self._shares)
        kept = bisect.bisect_right(range(len(data) + 1), length, key=lambda end: _characters(data[:end])) - 1
        surplus = len(data) - kept
        for index in reversed(range(self._shares_taken, len(self._shares))):
            offset, own, is_first = self._shares[index]
            dropped = min(surplus, len(own))
            self._shares[index] = Share(min(offset, length), own[: len(own) - dropped], is_first)
            surplus -= dropped


class _Match(NamedTuple):
    end: int  # a position in the shown text, like `start`
    start: int
    stop: str


class _StopFinder:
    """Finds stop strings in characters that arrive piece by piece, each with its position in the shown text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail = ""  # the longest ending that a stop string could continue
        self.held: list[int] = []  # the positions of its characters

    def feed(self, fresh: str, places: Sequence[int], *, shown: bool = True) -> list[_Match]:
        """The stops that end within `fresh`. Characters that are not `shown` take no room in the text."""
        text, places = self._tail + fresh, [*self.held, *places]
        found = [(text.find(stop), stop) for stop in self._stops]
        partial = min(_start_of_partial(text, stop) for stop in self._stops)
        self._tail, self.held = text[partial:], places[partial:]
        return [_Match(places[at + len(stop) - 1] + shown, places[at], stop) for at, stop in found if at >= 0]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that `stop` could continue; the length of `text` if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def _text(data: bytes, final: bool) -> str:
    """Unless `final`, a character that is cut short at the end is left out."""
    return codecs.utf_8_decode(data, "replace", final)[0]


def _characters(data: bytes) -> int:
    return len(data.decode(errors="replace"))
