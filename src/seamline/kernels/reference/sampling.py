"""The sampler in plain PyTorch, for all rows at once and on their device. `SampleRequest` says what it does.

Chances are added as integers. Their order then cannot matter, so a row's answer does not depend on its batch.
"""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seamline.kernels.reference.rows import places_in
from seamline.kernels.sampling import NOT_FINITE, NOTHING_ALLOWED, SampleRequest, SampleResult
from seamline.kernels.upload import upload

BEST_MASS = 2**38  # of a row's likeliest token. int64 holds that of 2**25 tokens
FLOATS = torch.finfo(torch.float32)


def start_sampling(logits: Tensor, draws: Sequence[SampleRequest]) -> Callable[[], list[SampleResult]]:
    """Nothing waits for the device until the answers are asked for, and they are read in one copy."""
    logits = logits[: len(draws)]
    tokens = _tokens(logits, draws).where(logits.isfinite().all(1, keepdim=True), NOT_FINITE)
    if not any(draw.logprob or draw.top_logprobs for draw in draws):
        return lambda: [SampleResult(token) for (token,) in tokens.tolist()]

    if most := max(draw.top_logprobs for draw in draws):
        tokens = torch.cat([tokens, logits.argsort(descending=True, stable=True)[:, :most]], 1)
    gaps = logits - logits.amax(1, keepdim=True)
    gap_bits = gaps.gather(1, tokens.clamp_min(0)).view(torch.int32)
    packed = torch.cat([tokens, gap_bits, _mass(gaps).sum(1, keepdim=True)], 1)

    def read() -> list[SampleResult]:
        ids, bits, totals = np.split(packed.cpu().numpy(), [tokens.shape[1], -1], 1)
        return list(map(_answer, draws, ids.tolist(), bits.astype(np.int32).view(np.float32).tolist(), totals.flat))

    return read


def _answer(draw: SampleRequest, ids: list[int], gaps: list[float], total: int) -> SampleResult:
    if ids[0] < 0:
        return SampleResult(ids[0])
    own, *top = ((gap - math.log(total / BEST_MASS), token) for gap, token in zip(gaps, ids, strict=True))
    return SampleResult(ids[0], own[0] if draw.logprob else None, top[: draw.top_logprobs])


def _tokens(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    """[rows, 1]"""
    edited = _edited(logits, draws)
    best, tokens = edited.max(1, keepdim=True)
    if any(draw.temperature for draw in draws):
        tokens = _sampled(edited, draws)
    tokens = tokens.where(best > -torch.inf, NOTHING_ALLOWED)
    if all(draw.scored_token is None for draw in draws):
        return tokens
    (given,) = upload(
        [np.array([-1 if draw.scored_token is None else draw.scored_token for draw in draws], np.int32)], logits.device
    )
    return tokens.where(given[:, None] < 0, given[:, None])


def _edited(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    size = logits.shape[1]
    seen = [np.append(np.frombuffer(draw.prompt_ids, "<i4"), np.array(draw.repeated, np.int32)) for draw in draws]
    biases = {row * size + token: bias for row, draw in enumerate(draws) for token, bias in draw.bias.items()}
    if any(map(len, seen)) or biases:
        logits = logits.flatten().clone()
        penalised = np.concatenate([row * size + ids for row, ids in enumerate(seen)])
        penalties = np.repeat([draw.repetition_penalty for draw in draws], [len(ids) for ids in seen])
        places, penalty = _uploaded(penalised, penalties, logits.device)
        logits[places] = (logits[places] / penalty).where(logits[places] > 0, logits[places] * penalty)
        places, bias = _uploaded(list(biases), list(biases.values()), logits.device)
        logits[places] += bias
        logits = logits.clamp(max=FLOATS.max).view(-1, size)
    if any(draw.allowed is not None for draw in draws):
        length = 4 * -(-size // 32)
        masks = (b"\xff" * length if draw.allowed is None else draw.allowed[:length] for draw in draws)
        (words,) = upload([np.frombuffer(b"".join(mask.ljust(length, b"\0") for mask in masks), "<i4")], logits.device)
        ids = places_in(logits, 1)
        logits = logits.where(words.view(len(draws), -1)[:, ids // 32] >> (ids % 32).int() & 1 == 1, -torch.inf)
    return logits


def _sampled(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    size = logits.shape[1]
    rules = [
        (
            min(max(draw.temperature, FLOATS.tiny), FLOATS.max),
            min(draw.top_k or size, size) if draw.temperature else 1,
            draw.top_p,
            draw.min_p,
            random.Random(draw.seed << 32 | draw.position).random(),
        )
        for draw in draws
    ]
    (uploaded,) = upload([np.array(rules, np.float32)], logits.device)
    temperature, top_k, top_p, min_p, point = uploaded.view(len(draws), -1).split(1, 1)
    ranked, tokens = logits.sort(descending=True, stable=True)
    places = places_in(ranked, 1)
    mass = _mass((ranked - ranked[:, :1]) / temperature).where(places < top_k, 0)
    through = mass.cumsum(1)
    kept = (through - mass < top_p * through[:, -1:]) & (mass >= min_p * BEST_MASS) | (places == 0)
    total = mass.where(kept, 0).sum(1, keepdim=True)
    passed = (through <= (point * total).long().minimum(total - 1)).sum(1, keepdim=True)
    return tokens.gather(1, passed.clamp(max=size - 1))


def _mass(gaps: Tensor) -> Tensor:
    """Of tokens whose logits lie so far below the best."""
    return (gaps.exp().nan_to_num(0) * BEST_MASS).long()


def _uploaded(places: ArrayLike, values: ArrayLike, device: torch.device) -> list[Tensor]:
    with np.errstate(over="ignore"):
        return upload([np.array(places, np.int32), np.array(values, np.float32)], device)
