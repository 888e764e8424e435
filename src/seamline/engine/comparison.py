"""Runs the same rows on a layout and on one rank, and finds the first stage after which their residuals differ."""

import math
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seamline.engine.preparation.deployment import Deployment, prepare
from seamline.engine.settings import Settings
from seamline.engine.supervision.launch import start_workers
from seamline.errors import InputError
from seamline.executor.descriptor import Segment, StepDescriptor, after_stage
from seamline.executor.homes import batch_of
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import SampleRequest
from seamline.planning.layout import Batch, Layout

PROMPT_TOKENS = (29, 1, 13, 6)  # ragged, so that slices are uneven and some are empty
DECODED_TOKENS = 2
PAGES_EACH = -(-(max(PROMPT_TOKENS) + DECODED_TOKENS) // PAGE_TOKENS)


@dataclass(frozen=True)
class Comparison:
    max_logprob_difference: float
    stage_differences: list[tuple[str, float]]  # the largest of any row, relative to that row's largest value
    tolerance: float

    @property
    def first_diverging_stage(self) -> str | None:
        return next((stage for stage, difference in self.stage_differences if not difference <= self.tolerance), None)


@dataclass(frozen=True)
class _Trace:
    """Of one segment."""

    logprobs: NDArray[np.float64]  # of the token after each
    residuals: list[NDArray[np.float32]]  # after each stage but the head: [tokens, ranks that hold them, width]


def compare(settings: Settings, tolerance: float | None = None, seed: int = 0) -> Comparison:
    """Random prompts are prefilled and then decoded a little, along the same given tokens on both sides.

    The two sides are loaded one after the other, so the model has to fit in memory only once.
    """
    prompts = max(len(PROMPT_TOKENS), settings.layout.attn_dp_size, 1 + len(settings.lora_paths))
    settings = replace(
        settings,
        layout=replace(settings.layout, dp_size=1),
        speculative_algorithm=None,
        speculative_num_steps=None,
        speculative_draft_model_path=None,
        max_running_requests=prompts,
        max_total_tokens=prompts * PAGES_EACH * PAGE_TOKENS,
        chunked_prefill_size=prompts * max(PROMPT_TOKENS),
    )
    ours = prepare(settings)
    theirs = prepare(replace(settings, layout=Layout(), transport="auto", trace=None, device=ours.job.settings.device))
    if ours.job.sizes.context < PAGES_EACH * PAGE_TOKENS or ours.job.sizes.running < prompts:
        raise InputError(f"A comparison needs room for {prompts} requests of {PAGES_EACH * PAGE_TOKENS} tokens.")
    rng = random.Random(seed)
    lengths = (PROMPT_TOKENS[index % len(PROMPT_TOKENS)] + DECODED_TOKENS + 1 for index in range(prompts))
    texts = [[rng.randrange(ours.decoder.vocabulary) for _ in range(length)] for length in lengths]

    *stages, head = (stage.declaration.name for stage in ours.plan.stages[Batch.WHOLE])
    expected, worst, gap = dict(_traces(theirs, texts)), np.zeros(len(stages) + 1), 0.0
    for key, found in _traces(ours, texts):
        wanted = expected.pop(key)
        gaps = np.abs(found.logprobs - wanted.logprobs)
        at_head = (gaps / np.maximum(1.0, -wanted.logprobs)).max()
        worst = np.maximum(worst, [*map(_difference, found.residuals, wanted.residuals), at_head])
        gap = np.maximum(gap, gaps.max())
    differences = list(zip([*stages, head], map(_without_nan, worst), strict=True))
    tolerance = _default_tolerance(ours.job.settings) if tolerance is None else tolerance
    return Comparison(_without_nan(gap), differences, tolerance)


def _default_tolerance(settings: Settings) -> float:
    """Sums in another order differ in their last bits, and each later rounding to a narrow type magnifies that."""
    if settings.exact:
        return 0.0
    widths = {settings.dtype, settings.kv_cache_dtype}
    rounds = widths != {"float32"} or settings.quantization or settings.gather_dtype != "auto"
    return 0.1 if rounds else 1e-3


def _traces(deployment: Deployment, texts: list[list[int]]) -> Iterator[tuple[tuple[int, int], _Trace]]:
    """Each with its text and its first position."""
    layout, taps = deployment.plan.layout, tuple(map(after_stage, range(len(deployment.plan.parts) - 1)))
    with closing(start_workers(deployment.job)) as workers:
        for descriptor in _steps(texts, deployment.job.settings, taps):
            workers.submit(0, descriptor)
            answered = workers.collect()
            assert answered
            replies = iter(answered[1])
            for segments in descriptor.groups:
                holders = layout.residual_span(batch_of(segments, layout))
                yield from (((each.state, each.start), _read_trace(each, holders, replies)) for each in segments)


def _read_trace(segment: Segment, holders: int, replies: Iterator[Any]) -> _Trace:
    tokens = len(segment.tokens)
    logprobs = [math.nan if drawn.logprob is None else drawn.logprob for drawn in islice(replies, tokens)]
    copies = (b"".join(islice(replies, tokens * holders)) for _ in segment.taps)
    return _Trace(np.array(logprobs), [np.frombuffer(rows, np.float32).reshape(tokens, holders, -1) for rows in copies])


def _steps(texts: list[list[int]], settings: Settings, taps: tuple[int, ...]) -> Iterator[StepDescriptor]:
    """Each text starts one step after the last, so that groups meet prefills, decodes and idleness in one step.

    The texts take the base model and the adapters in turn.
    """
    groups, models = settings.layout.attn_dp_size, 1 + len(settings.lora_paths)
    for step in range(len(texts) + DECODED_TOKENS):
        descriptor = StepDescriptor([[] for _ in range(groups)])
        for index, text in enumerate(texts):
            if 0 <= step - index <= DECODED_TOKENS:
                stop = len(text) - 1 - DECODED_TOKENS + step - index
                start = 0 if step == index else stop - 1
                draws = [SampleRequest(at, scored_token=text[at + 1], logprob=True) for at in range(start, stop)]
                pages = list(range(index * PAGES_EACH, (index + 1) * PAGES_EACH))
                segment = Segment(text[start:stop], start, pages, index, draws, adapter=index % models, taps=taps)
                descriptor.groups[index % groups].append(segment)
        yield descriptor


def _difference(found: NDArray[np.float32], wanted: NDArray[np.float32]) -> float:
    with np.errstate(all="ignore"):  # a fault may well leave infinities
        return float((np.abs(found - wanted).max(-1) / (np.abs(wanted).max(-1) + 1e-30)).max())


def _without_nan(difference: float) -> float:
    return math.inf if math.isnan(difference) else float(difference)
