"""Splits a leading `<think>` block from the answer, as the text arrives."""

from enum import Enum, auto

from seamline.server.markers import split_at_marker

THINK_START = "<think>"
THINK_END = "</think>"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # as Qwen's and GLM's templates name it, and DeepSeek's and Kimi's
# SGLang's parsers for these tags: of models that open the block themselves, and of those that start inside it.
MAY_THINK = ("qwen3", "deepseek-v3", "glm45")
ALREADY_THINKING = ("deepseek-r1", "qwen3-thinking")


class _State(Enum):
    START = auto()
    REASONING = auto()
    GAP = auto()  # the space between the block and the answer
    ANSWER = auto()


class ReasoningParser:
    def __init__(self, *, opened: bool) -> None:
        """`opened` says that the prompt has opened the block."""
        self._opened = opened
        self._state = _State.START
        self._held = ""

    def read(self, new_text: str, *, final: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. A block that never closes is all reasoning."""
        text = self._held + new_text
        self._held = ""
        reasoning = ""

        if self._state is _State.START:
            stripped = text.lstrip()
            after_tag = stripped.removeprefix(THINK_START).lstrip()
            is_undecided = not after_tag or THINK_START.startswith(stripped)
            if is_undecided and not final:
                self._held = text
                return "", ""
            if self._opened or stripped.startswith(THINK_START):
                self._state = _State.REASONING
                text = after_tag
            else:
                self._state = _State.ANSWER

        if self._state is _State.REASONING:
            reasoning, rest, is_closed = split_at_marker(text, [THINK_END], final=final)
            if not is_closed:
                self._held = rest
                return reasoning, ""
            self._state = _State.GAP
            text = rest.lstrip().removeprefix(THINK_END)

        if self._state is _State.GAP:
            text = text.lstrip()
            if text:
                self._state = _State.ANSWER
        return reasoning, text
