"""Rotary position embeddings, with the frequency scalings of Llama 3 and YaRN."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from seamline.checkpoint.config import Config
from seamline.errors import CheckpointError
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Loader

LARGEST_SETTING = 1e30

Rotate = Callable[[Rows, int, Tracer], None]
"""Turns [rows, heads, width], the rows of a span, in place."""


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair of columns
    scale: float = 1.0  # of cos and sin
    interleaved: bool = False
    score_scale: float = 1.0  # what YaRN asks of MLA's attention scores
    resting: int = 0  # further pairs that do not turn, and so set the halves of each pair further apart
    axes: tuple[int, ...] = ()  # for each pair, whether a picture's time, row or column turns it

    @property
    def width(self) -> int:
        """It turns so many of a head's first columns."""
        return 2 * (len(self.frequencies) + self.resting)

    @classmethod
    def of_heads(cls, config: Config, head_width: int) -> Rope:
        """On as much of each head as the config says."""
        c = config.rope
        part = c.number("partial_rotary_factor", default=1.0)
        width = c.size("rotary_dim", default=int(head_width * min(max(part, 0), 1)), least=0)
        if not 0 <= part <= 1 or width > head_width or (part < 1 and width != int(head_width * part)):
            raise CheckpointError(
                f"The config's partial_rotary_factor {part} and rotary_dim {width} do not name one part of a head's "
                f"{head_width} columns. Correct config.json."
            )
        return cls.read(config, width)

    @classmethod
    def read(cls, config: Config, width: int, *, interleaved: bool = False) -> Rope:
        """On `width` columns."""
        c = config.rope
        c.require("extrapolation_factor", 1)
        c.require("apply_yarn_scaling", True)
        c.require("apply_scale", True)
        kind = c.choice("rope_type", ("default", "linear", "llama3", "yarn"))
        theta = _positive(c, "rope_theta", 10000.0, above=1)
        if width % 2:
            raise CheckpointError(f"Rope turns pairs of columns, but the config's heads are {width} wide.")
        frequencies, scale, score_scale = _plain(theta, width), 1.0, 1.0
        if kind == "linear":
            frequencies = tuple(each / _positive(c, "factor") for each in frequencies)
        elif kind == "llama3":
            frequencies = _llama3(frequencies, c)
        elif kind == "yarn":
            original = c.size("original_max_position_embeddings")
            factor = _positive(c, "factor", config.size("max_position_embeddings", default=original) / original)
            frequencies = _yarn(frequencies, c, theta, factor, original)
            own, every = (_positive(c, key) if c.number(key, default=0) else 0 for key in ("mscale", "mscale_all_dim"))
            scale = _mscale(factor, own) / _mscale(factor, every) if own and every else _mscale(factor, 1)
            scale *= _positive(c, "attn_factor", 1)  # transformers ignores it; checkpoints that have it mean it
            scale, score_scale = c.number("attention_factor", default=scale), _mscale(factor, every) ** 2
        return cls(frequencies, scale, interleaved, score_scale)

    def on_three_axes(self, config: Config, usual: tuple[int, int, int]) -> Rope:
        """The pairs go to the axes in turn, until the row and the column have their sections."""
        config.rope.require("mrope_interleaved", True)
        sections = config.rope.sizes("mrope_section", default=usual)
        if len(sections) != 3:
            raise CheckpointError(f"The config's mrope_section is {list(sections)}. It must have three numbers.")
        pairs = range(len(self.frequencies))
        return replace(self, axes=tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs))

    def load(self, loader: Loader, ordered: bool = False) -> Rotate:
        """`ordered` is for a block that takes its rows in token order."""
        frequencies, pairs = loader.constant(self.frequencies), len(self.frequencies)
        at_rest = loader.constant([1.0] * (self.width // 2) + [0.0] * (self.width // 2))
        by_axis = [
            loader.constant([each * (own == axis) for each, own in zip(self.frequencies, self.axes, strict=True)])
            for axis in range(3 * bool(self.axes))
        ]

        def on_axes(span: int, turning: Rows, tracer: Tracer) -> None:
            """Each axis leaves the others' pairs at angle zero, so turning one table by the rest rounds nothing."""
            tracer.kernels.angles(tracer.tables.axis(0, span), by_axis[0], self.scale, turning)
            more = tracer.like(turning, turning.width)
            for axis in (1, 2):
                tracer.kernels.angles(tracer.tables.axis(axis, span), by_axis[axis], 1.0, more)
                tracer.kernels.rope(turning.heads(1, turning.width), more, interleaved=False)

        def angles(span: int, tracer: Tracer) -> Rows:
            turning = tracer.buffer(span, 2 * pairs)
            if self.axes:
                on_axes(span, turning, tracer)
            else:
                positions = tracer.tables.recurrence().positions if ordered else tracer.tables.column("positions", span)
                tracer.kernels.angles(positions, frequencies, self.scale, turning)
            if not self.resting:
                return turning
            out = tracer.buffer(span, self.width)
            tracer.kernels.fill(out, at_rest)
            tracer.kernels.take(turning.heads(2, pairs), out.heads(2, self.width // 2).columns(0, pairs))
            return out

        def rotate(x: Rows, span: int, tracer: Tracer) -> None:
            if pairs:
                table = tracer.once((self, span, ordered), lambda: angles(span, tracer))
                tracer.kernels.rope(x.columns(0, self.width), table, self.interleaved)

        return rotate


NO_ROPE = Rope(())


@cache
def _plain(theta: float, width: int) -> tuple[float, ...]:
    """Rounded to float32 at each step, as in training: far into a context, the last bit is a visible angle."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    return tuple((1 / np.array([theta ** float(exponent) for exponent in exponents], np.float32)).tolist())


def _llama3(frequencies: tuple[float, ...], c: Config) -> tuple[float, ...]:
    """Slow down the pairs that turn less than `low` times over the original context, and blend up to `high`."""
    factor, low = _positive(c, "factor"), _positive(c, "low_freq_factor")
    high, original = _positive(c, "high_freq_factor", above=low), c.size("original_max_position_embeddings")
    turns = (each * original / math.tau for each in frequencies)
    return _blend(frequencies, [(high - count) / (high - low) for count in turns], factor)


def _yarn(frequencies: tuple[float, ...], c: Config, theta: float, factor: float, original: int) -> tuple[float, ...]:
    """The same idea, with the ramp linear in the pair's index (Peng et al. 2023, "NTK by parts")."""
    pairs = len(frequencies)

    def pair_that_turns(count: float) -> float:
        return pairs * math.log(original / (count * math.tau)) / math.log(theta)

    low, high = pair_that_turns(_positive(c, "beta_fast", 32)), pair_that_turns(_positive(c, "beta_slow", 1))
    if c.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return _blend(frequencies, [(pair - low) / (high - low or 0.001) for pair in range(pairs)], factor)


def _blend(frequencies: tuple[float, ...], slowed: list[float], factor: float) -> tuple[float, ...]:
    parts = (min(max(part, 0.0), 1.0) for part in slowed)
    return tuple(each * (1 - part + part / factor) for each, part in zip(frequencies, parts, strict=True))


def _mscale(factor: float, weight: float) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _positive(c: Config, key: str, default: float | None = None, above: float = 1 / LARGEST_SETTING) -> float:
    value = c.number(key, default=default)
    if not above < value < LARGEST_SETTING:
        raise CheckpointError(
            f"The rope setting {key} is {value}, but must lie between {above} and {LARGEST_SETTING}. "
            "Correct config.json."
        )
    return value
