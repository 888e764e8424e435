"""Runs the same rows on a layout and on one rank, and finds the first stage after which their residuals differ."""

import math
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from seamline.engine.preparation.deployment import Deployment, prepare
from seamline.engine.settings import Settings
from seamline.engine.supervision.launch import start_workers
from seamline.errors import InputError
from seamline.kernels.operands import PAGE_TOKENS
from seamline.kernels.sampling import Draw, Drawn
from seamline.planning.layout import Batch, Layout
from seamline.stream.descriptor import Descriptor, Segment
from seamline.stream.taps import read_taps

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
    alone = Layout(gather_dtype=settings.layout.gather_dtype, exact=settings.layout.exact)
    ours = prepare(settings)
    theirs = prepare(replace(settings, layout=alone, transport="auto", trace=None, device=ours.job.settings.device))
    if ours.job.sizes.context < PAGES_EACH * PAGE_TOKENS or ours.job.sizes.running < prompts:
        raise InputError(f"A comparison needs room for {prompts} requests of {PAGES_EACH * PAGE_TOKENS} tokens.")
    rng = random.Random(seed)
    lengths = (PROMPT_TOKENS[index % len(PROMPT_TOKENS)] + DECODED_TOKENS + 1 for index in range(prompts))
    texts = [[rng.randrange(ours.decoder.vocabulary) for _ in range(length)] for length in lengths]

    with tempfile.TemporaryDirectory() as our_taps, tempfile.TemporaryDirectory() as their_taps:
        our_logprobs, their_logprobs = _score(ours, texts, our_taps), _score(theirs, texts, their_taps)
        *stages, head = (stage.declaration.name for stage in ours.plan.stages[Batch.WHOLE])
        differences = [(name, _difference(at, Path(our_taps), Path(their_taps))) for at, name in enumerate(stages)]
    gaps = {key: abs(our_logprobs[key] - logprob) for key, logprob in their_logprobs.items()}
    differences.append((head, _worst([gap / max(1.0, -their_logprobs[key]) for key, gap in gaps.items()])))
    tolerance = _default_tolerance(ours.job.settings) if tolerance is None else tolerance
    return Comparison(_worst(list(gaps.values())), differences, tolerance)


def _default_tolerance(settings: Settings) -> float:
    """Sums in another order differ in their last bits, and each later rounding to a narrow type magnifies that."""
    if settings.layout.exact:
        return 0.0
    widths = {settings.dtype, settings.kv_cache_dtype}
    rounds = widths != {"float32"} or settings.quantization or settings.layout.gather_dtype != "auto"
    return 0.1 if rounds else 1e-3


def _score(deployment: Deployment, texts: list[list[int]], taps: str) -> dict[tuple[int, int], float]:
    """The logprob of the token after each (text, position)."""
    logprobs = {}
    with closing(start_workers(replace(deployment.job, taps=taps))) as workers:
        for descriptor in _steps(texts, deployment.job.settings):
            workers.submit(0, descriptor)
            answered = workers.collect()
            assert answered
            keys = [(each.state, draw.position) for group in descriptor.groups for each in group for draw in each.draws]
            for key, drawn in zip(keys, answered[1], strict=True):
                assert isinstance(drawn, Drawn)
                logprobs[key] = math.nan if drawn.logprob is None else drawn.logprob
    return logprobs


def _steps(texts: list[list[int]], settings: Settings) -> Iterator[Descriptor]:
    """Each text starts one step after the last, so that groups meet prefills, decodes and idleness in one step.

    The texts take the base model and the adapters in turn.
    """
    groups, models = settings.layout.attn_dp_size, 1 + len(settings.lora_paths)
    for step in range(len(texts) + DECODED_TOKENS):
        descriptor = Descriptor([[] for _ in range(groups)])
        for index, text in enumerate(texts):
            if 0 <= step - index <= DECODED_TOKENS:
                stop = len(text) - 1 - DECODED_TOKENS + step - index
                start = 0 if step == index else stop - 1
                draws = [Draw(at, given=text[at + 1], logprob=True) for at in range(start, stop)]
                pages = list(range(index * PAGES_EACH, (index + 1) * PAGES_EACH))
                segment = Segment(text[start:stop], start, pages, index, draws, adapter=index % models)
                descriptor.groups[index % groups].append(segment)
        yield descriptor


def _difference(stage: int, ours: Path, theirs: Path) -> float:
    expected, found = dict(read_taps(theirs, stage)), list(read_taps(ours, stage))
    if {key for key, _ in found} != expected.keys():
        return math.inf
    return _worst(
        [float((row - expected[key]).abs().max() / (expected[key].abs().max() + 1e-30)) for key, row in found]
    )


def _worst(differences: list[float]) -> float:
    return max(math.inf if math.isnan(difference) else difference for difference in differences)
