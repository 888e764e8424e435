"""Adapts the length of a request's drafts to how many of their tokens the target accepts."""

MIN_ACCEPTANCE = 0.3  # a token is drafted only if it is at least this likely to be accepted
DECAY = 0.75  # the weight that the earlier drafts keep after each new one
MAX_PAUSE_STEPS = 16


class DraftLengthPolicy:
    """Drafts as many tokens as are likely to be accepted. If that is none, it backs off exponentially."""

    def __init__(self) -> None:
        # Decayed counts of tokens. They start out hopeful, so that the first drafts are long enough to learn from.
        self._accepted = 3.0
        self._tested = 4.0
        self._pause_steps = 0
        self._pause_steps_left = 0

    def next_length(self, max_length: int) -> int:
        if self._pause_steps_left:
            self._pause_steps_left -= 1
            return 0
        acceptance_rate = self._accepted / self._tested
        for length in range(1, max_length):
            # One more token is accepted only if all those before it are.
            if acceptance_rate ** (length + 1) < MIN_ACCEPTANCE:
                return length
        return max_length

    def record(self, num_drafted: int, num_accepted: int) -> None:
        num_tested = min(num_drafted, num_accepted + 1)  # the tokens after the first rejected one tell nothing
        self._accepted = DECAY * self._accepted + num_accepted
        self._tested = DECAY * self._tested + num_tested
        if num_accepted == 0 and self._accepted < MIN_ACCEPTANCE * self._tested:
            doubled = max(2 * self._pause_steps, 1)
            self._pause_steps = min(doubled, MAX_PAUSE_STEPS)
        else:
            self._pause_steps = 0
        self._pause_steps_left = self._pause_steps
