"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from seamline.blocks.bias import Bias
from seamline.blocks.block import Block, Weights, summed
from seamline.blocks.context_parallel import attention_placement, for_whole_group, key_exchanges
from seamline.blocks.heads import Heads
from seamline.blocks.indexer import BlockIndexer
from seamline.blocks.key_cache import KeyCache
from seamline.blocks.norm import NormAcross, NormAt, norm_across_ranks, squares_exchanges
from seamline.blocks.projections import OutputGate, Projection
from seamline.blocks.rope import Rope
from seamline.executor.stage import Reader, Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows
from seamline.loading.loader import Linear, Loader, rows_of
from seamline.planning.declarations import Branch
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.shards import Parts, scaled


@dataclass(frozen=True)
class Attention(Block):
    at: Weights
    hidden: int
    heads: Heads
    rope: Rope
    scale: float | None = None  # of the scores; by default one over the root of the head width
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormAt | None = None  # of each query and key head
    norm_spans_heads: bool = False  # of all queries together, and all keys
    window: int | None = None
    indexer: BlockIndexer | None = None
    gate: OutputGate | None = None
    queries: Projection | None = None  # in place of q_proj
    values: Projection | None = None  # in place of v_proj
    inputs: int | None = None  # the width of what it reads, if that is not the model's
    input_scale: float = 1.0
    output_scale: float = 1.0

    @property
    def has_state(self) -> bool:
        return self.window is not None

    def terms(self) -> Sequence[Block]:
        return (self, Bias(self.at / "o_proj", self.hidden, self.output_scale)) if self.output_bias else (self,)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        placement, h = attention_placement(layout, batch), self.heads
        ranks = layout.attention_tp
        widths = _entry_widths(h, ranks, layout.parts(ranks), self.indexer.width if self.indexer else 0)
        norm = squares_exchanges(ranks, h.count + h.groups) if self.norm_spans_heads else ()
        return Branch(
            self.at.path,
            takes=placement.span,
            leaves=placement,
            wire=summed(self.hidden, numerics),
            grains=h.count,
            exchanges=(*norm, *key_exchanges(layout, batch, *widths)),
        )

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        width, count = self.heads.width, self.heads.count
        heads, groups, group_of = self.heads.share(layout.parts(layout.attention_tp), rank % layout.attention_tp)
        project = self._load_projections(heads, groups, loader)
        normalize = self._load_norms(heads, groups, layout.attention_tp, loader)
        rotate = self.rope.load(loader)
        indexer = self.indexer.load(self.hidden, groups, loader) if self.indexer else None
        gate = self.gate.load(self.hidden, count, heads, width, loader) if self.gate else None
        output = (self.at / "o_proj").weight(self.hidden, count * width).along(1, scaled(heads, width))
        mix = loader.matrix(Linear(rows_of(output), grain=width, scales=[self.output_scale]))
        cache = KeyCache(loader, len(groups), (width, width), self.window)
        loader.attends(cache.pages, len(heads), self.indexer.selection.most if self.indexer else self.window)
        query_width, key_width = len(heads) * width, len(groups) * width
        index_width = self.indexer.width if self.indexer else 0
        scale = width**-0.5 if self.scale is None else self.scale

        def run(x: Rows, tracer: Tracer) -> Rows:
            kernels, span = tracer.kernels, layout.attention_span(tracer.batch)
            row = tracer.like(x, query_width + 2 * key_width + index_width)
            projected, index_key = row.split(row.width - index_width, index_width)
            project(x, projected, tracer)
            turned = row.columns(0, query_width + key_width)
            queries, keys = (part.heads(part.width // width, width) for part in turned.split(query_width, key_width))
            normalize(queries, keys, tracer)
            rotate(turned.heads(len(heads) + len(groups), width), span, tracer)
            if indexer:
                indexer.prepare(x, index_key, span, tracer)

            gathered = for_whole_group(row.columns(query_width, row.width), tracer)
            entries, index_keys = gathered.split(2 * key_width, index_width)
            cache.store(entries, tracer)
            context = cache.context(span, tracer, indexer.choose(x, index_keys, span, tracer) if indexer else None)

            attended, out = tracer.like(x, query_width), tracer.sum(x, self.hidden)
            kernels.attend(queries, cache.pages, group_of, context, scale, attended.heads(len(heads), width))
            if gate:
                gate(x, attended.heads(len(heads), width), tracer)
            kernels.matmul(attended, mix, out)
            return out

        return Shard(run)

    def _load_projections(self, heads: range, groups: range, loader: Loader) -> Reader:
        """From x to [queries | keys | values]. The plain ones are a single matrix."""
        h = self.heads
        query, key = (h.count * h.width, scaled(heads, h.width)), (h.groups * h.width, scaled(groups, h.width))
        parts = [("q_proj", query, self.queries), ("k_proj", key, None), ("v_proj", key, self.values)]
        plain = [(self.at / name, size, own) for name, (size, own), special in parts if not special]
        weights = rows_of(*(at.weight(size, self.inputs or self.hidden).along(0, own) for at, size, own in plain))
        biases = [at.bias(size).along(0, own) for at, size, own in plain if self.qkv_bias]
        matrix = loader.matrix(Linear(weights, scales=[self.input_scale] * len(plain), biases=biases))
        to_queries = self.queries.load(self.hidden, *query, loader) if self.queries else None
        to_values = self.values.load(self.hidden, *key, loader) if self.values else None

        def project(x: Rows, out: Rows, tracer: Tracer) -> None:
            queries, rest, values = out.split(
                len(query[1]) * bool(to_queries), matrix.outputs, len(key[1]) * bool(to_values)
            )
            tracer.kernels.matmul(x, matrix, rest)
            for special, columns in ((to_queries, queries), (to_values, values)):
                if special:
                    special(x, columns, tracer)

        return project

    def _load_norms(self, heads: range, groups: range, ranks: int, loader: Loader) -> Reader:
        """Norms queries and keys in place."""
        h = self.heads
        norms = [self.qk_norm(self.at / name) for name in ("q_norm", "k_norm")] if self.qk_norm else []
        if self.norm_spans_heads:
            shares = (h.count, heads, heads), (h.groups, groups, h.groups_begun_by(heads))
            across = [
                NormAcross(
                    norm.weight(total * h.width, loader, scaled(held, h.width)), norm.eps, total, total, held, counted
                )
                for norm, (total, held, counted) in zip(norms, shares, strict=True)
            ]
            return lambda queries, keys, tracer: norm_across_ranks(
                ranks, tracer, *zip(across, (queries, keys), strict=True)
            )
        loaded = [norm.load(h.width, loader) for norm in norms]

        def normalize(queries: Rows, keys: Rows, tracer: Tracer) -> None:
            for norm, rows in zip(loaded, (queries, keys), strict=False):
                norm(rows, rows, tracer)

        return normalize


@cache
def _entry_widths(heads: Heads, ranks: int, parts: Parts, more: int) -> tuple[int, ...]:
    return tuple(2 * len(heads.share(parts, index)[1]) * heads.width + more for index in range(ranks))
