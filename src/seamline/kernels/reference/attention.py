"""The reference's reading of the paged cache: attention, sparse selection and pooling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from seamline.kernels.operands import PAGE_TOKENS, Context, Pages, Rows, Selection
from seamline.kernels.reference.rows import for_each, is_known, live, places_in

MOST_GATHERED = 1 << 25  # elements of the cache at once


@dataclass(frozen=True)
class _Seen:
    """The cache as some rows see it. Those that see fewer tokens than others repeat their last."""

    rows: slice
    positions: Tensor  # [rows, 1]
    visible: Tensor  # bool [rows, tokens]
    entries: Tensor  # float32 [rows, tokens, heads, width]


def attend(
    queries: Rows, cache: Pages, cache_head: Sequence[int], context: Context, scale: float, sinks: Tensor | None
) -> Tensor:
    out = queries.data.new_zeros(len(live(queries)), len(cache_head), cache.value_width)
    for seen in _look(queries, cache, context):
        tokens, first = seen.visible.shape[1], 0
        for head, readers in groupby(cache_head):
            heads = slice(first, first := first + len(list(readers)))
            entries, visible = seen.entries[:, :, head], seen.visible
            values = entries[..., : cache.value_width] if cache.values_in_keys else entries[..., cache.key_width :]
            if context.selected:
                visible = visible & _marked(context.selected.data[seen.rows, head], tokens)
            scores = queries.data[seen.rows, heads] @ entries[..., : cache.key_width].mT * scale
            scores = scores.where(visible[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[heads, None].expand(len(scores), -1, 1)], -1)
            mixed = scores.softmax(-1)[..., :tokens] @ values
            out[seen.rows, heads] = mixed.where(visible.any(-1)[:, None, None], torch.nan)
    return out


def select(queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection) -> Tensor:
    lists = 1 if weights else queries.data.shape[1]
    out = context.positions.new_zeros(len(live(queries)), lists, rule.most)
    for seen in _look(queries, cache, context, multiple=rule.block):
        products = queries.data[seen.rows] @ seen.entries[:, :, 0, : cache.key_width].mT
        if weights:
            scores = (weights.data[seen.rows, None] @ products.relu())[..., rule.block - 1 :: rule.block]
            candidates = (seen.positions[..., None] + 1) // rule.block
        else:
            scores = products.unflatten(-1, (products.shape[-1] // rule.block, rule.block)).amax(-1)
            candidates = seen.positions[..., None] // rule.block + 1
        units, tokens = places_in(scores, -1), places_in(products, -1)
        # The largest product of a block may be finite when another is not.
        unsound = (~scores.isfinite() & (units < candidates)) if weights else ~products.isfinite()
        failed = unsound.any(-1, keepdim=True) & (candidates > rule.units)
        scores = scores.where(units < candidates - rule.local, torch.inf).where(units < candidates, -torch.inf)
        best = scores.argsort(descending=True, stable=True)[..., : rule.units]
        won = (_marked(best, len(units)) | (units >= candidates)) & ~failed
        listed = tokens.where(won[..., tokens // rule.block] & seen.visible[:, None], len(tokens)).sort().values
        out[seen.rows] = pad(listed.where(listed < len(tokens), -1), (0, rule.most), value=-1)[..., : rule.most]
    return out


def pool(rows: Rows, cache: Pages, context: Context, bias: Tensor) -> Tensor:
    out = torch.zeros_like(live(rows))
    for seen in _look(rows, cache, replace(context, window=len(bias)), multiple=len(bias)):
        keys, gates = seen.entries[:, :, 0].chunk(2, -1)
        out[seen.rows] = ((gates + bias).softmax(1) * keys).sum(1).where((seen.positions + 1) % len(bias) == 0, 0)
    return out


def _look(rows: Rows, cache: Pages, context: Context, multiple: int = 1) -> Iterator[_Seen]:
    """A few rows at a time, each with the same `multiple` of tokens."""
    positions, first_page = (for_each(rows, table)[:, None] for table in (context.positions, context.first_page))
    reach = context.reach or len(context.pages) * PAGE_TOKENS
    if is_known(positions) and len(positions):
        reach = int(positions.max()) + 1
    window = min(context.window or reach, reach)
    offsets = torch.arange(window + -window % multiple, device=positions.device)
    at_once = max(1, MOST_GATHERED // max(1, len(offsets) * cache.data.shape[2] * cache.data.shape[3]))
    for start in range(0, len(positions), at_once):
        some = slice(start, min(start + at_once, len(positions)))
        tokens = (positions[some] + 1 - window).clamp_min(0) + offsets
        read = tokens.minimum(positions[some])
        pages = context.pages[first_page[some] + read // PAGE_TOKENS].long()
        yield _Seen(some, positions[some], tokens == read, cache.data[pages, read % PAGE_TOKENS].float())


def _marked(listed: Tensor, size: int) -> Tensor:
    """bool [..., size]: the places that each list names."""
    places = listed.where((listed >= 0) & (listed < size), size).long()
    return places.new_zeros(*listed.shape[:-1], size + 1, dtype=torch.bool).scatter(-1, places, True)[..., :size]
