"""Multi-head latent attention (DeepSeek-V2).

The cache holds one latent and one rotary key per token. The key's up-projection is absorbed into the query, and the
value's applied after attention, in prefill and decode alike, so that both give the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from seamline.blocks.bias import Bias
from seamline.blocks.block import Block, Weights, summed
from seamline.blocks.context_parallel import attention_placement, for_whole_group, key_exchanges
from seamline.blocks.indexer import INDICES, LoadedIndexer, TokenIndexer
from seamline.blocks.key_cache import KeyCache
from seamline.blocks.norm import RMSNorm
from seamline.blocks.projections import OutputGate
from seamline.blocks.rope import Rope, Rotate
from seamline.blocks.rules import Read
from seamline.checkpoint.config import Config
from seamline.checkpoint.tensors import Piece
from seamline.errors import CheckpointError
from seamline.executor.stage import Shard
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Matrix, Rows
from seamline.loading.loader import Linear, Loader, rows_of
from seamline.planning.declarations import Branch, Prologue, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.shards import scaled, share

LATENT_EPS = 1e-6  # in most families the latent norms do not follow the config's rms_norm_eps


def latent_norm(at: Weights, width: int) -> Read:
    return RMSNorm(at, LATENT_EPS)


@dataclass(frozen=True)
class LatentHeads:
    count: int
    query_latent: int  # 0 where queries come straight from the input
    latent: int
    plain: int  # the part of a query or key that rope leaves alone
    rotary: int
    value: int

    @classmethod
    def read(cls, c: Config) -> "LatentHeads":
        return cls(
            c.size("num_attention_heads"),
            c.size("q_lora_rank", default=0),
            c.size("kv_lora_rank"),
            c.size("qk_nope_head_dim"),
            c.size("qk_rope_head_dim", least=0),
            c.size("v_head_dim"),
        )

    @property
    def key(self) -> int:
        return self.latent + self.rotary


@dataclass(frozen=True)
class LatentAttention(Block):
    at: Weights
    hidden: int
    heads: LatentHeads
    rope: Rope
    bias: bool = False
    norm: Callable[[Weights, int], Read] = latent_norm  # of a latent, given its width
    rotary_norm: Read | None = None
    gate: OutputGate | None = None
    sinks: bool = False
    window: int | None = None
    indexer: TokenIndexer | None = None
    reuses_indices: bool = False  # those of the latest layer that ran its indexer

    def __post_init__(self) -> None:
        if self.indexer and not self.heads.query_latent:
            raise CheckpointError("Sparse attention needs a q_lora_rank, and the config has none. Correct config.json.")

    @property
    def has_state(self) -> bool:
        return self.window is not None or bool(self.indexer and self.indexer.pooled)

    @property
    def _own_indexer(self) -> TokenIndexer | None:
        return None if self.reuses_indices else self.indexer

    @property
    def _latents(self) -> tuple[int, int, int, int]:
        """The widths of [query latent | index heads' weights | index entry | latent and rotary key]."""
        indexer = self._own_indexer
        return self.heads.query_latent, indexer.heads if indexer else 0, indexer.entry if indexer else 0, self.heads.key

    def terms(self) -> Sequence[Block]:
        return (self, Bias(self.at / "o_proj", self.hidden)) if self.bias else (self,)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        placement = attention_placement(layout, batch)
        latents = Prologue(f"{self.at.path}.latents", Wire(sum(self._latents)))
        indices = self.indexer.passed if self.indexer else None
        return Branch(
            self.at.path,
            takes=placement.span,
            leaves=placement,
            wire=summed(self.hidden, numerics),
            grains=self.heads.count,
            prologue=latents if self._compresses_first(layout) else None,
            exchanges=key_exchanges(layout, batch, sum(self._latents[2:])),
            gives=None if self.reuses_indices else indices,
            needs=indices if self.reuses_indices else None,
        )

    def _compresses_first(self, layout: Layout) -> bool:
        """With a gate, or without a query latent, the whole input must move anyway, so there is nothing to gain."""
        return layout.enable_attn_tp_input_scattered and self.heads.query_latent > 0 and not self.gate

    def load(self, layout: Layout, rank: int, loader: Loader) -> Shard:
        at, h = self.at, self.heads
        heads = share(h.count, layout.parts(layout.attention_tp), rank % layout.attention_tp)
        rotate = self.rope.load(loader)
        indexer = self._own_indexer.load(self.hidden, h.query_latent, loader) if self._own_indexer else None
        compress = self._load_compression(loader, rotate, indexer)
        query = (at / ("q_b_proj" if h.query_latent else "q_proj")).weight(
            h.count * (h.plain + h.rotary), h.query_latent or self.hidden
        )
        to_queries = loader.matrix(Linear(rows_of(query.along(0, scaled(heads, h.plain + h.rotary)))))

        def expansion(start: int, stop: int) -> Callable[[int], Sequence[Piece]]:
            whole = (at / "kv_b_proj").weight(h.count * (h.plain + h.value), h.latent)
            return lambda head: [whole.along(0, scaled(range(start, stop), 1, head * (h.plain + h.value)))]

        absorb = loader.matrix(Linear(expansion(0, h.plain), heads, transposed=True))
        to_values = loader.matrix(Linear(expansion(h.plain, h.plain + h.value), heads))
        output = (at / "o_proj").weight(self.hidden, h.count * h.value).along(1, scaled(heads, h.value))
        mix = loader.matrix(Linear(rows_of(output), grain=h.value))
        gate = self.gate.load(self.hidden, h.count, heads, h.value, loader) if self.gate else None
        sinks = loader.vector((at / "sinks").itself(h.count).along(0, heads)) if self.sinks else None
        cache = KeyCache(loader, 1, (h.key, h.latent), self.window, in_keys=True)
        loader.attends(cache.pages, len(heads), self.indexer.selection.most if self.indexer else self.window)
        scale = (h.plain + h.rotary) ** -0.5 * self.rope.score_scale
        for_queries, for_cache = sum(self._latents[:2]), self._latents[2:]

        def run(x: Rows, tracer: Tracer) -> Rows:
            kernels, span = tracer.kernels, layout.attention_span(tracer.batch)

            def per_head(width: int) -> tuple[Rows, Rows]:
                flat = tracer.like(x, len(heads) * width)
                return flat, flat.heads(len(heads), width)

            latents = x if self._compresses_first(layout) else compress(x, span, tracer)
            index_entries, keys = for_whole_group(latents.columns(for_queries, latents.width), tracer).split(*for_cache)
            cache.store(keys, tracer)
            if indexer:
                tracer.kept[INDICES] = indexer.choose(latents.columns(0, for_queries), index_entries, span, tracer)
            selected = tracer.kept[INDICES].heads(1, self.indexer.selection.most) if self.indexer else None

            (flat_queries, queries), (_, absorbed) = per_head(h.plain + h.rotary), per_head(h.key)
            kernels.matmul(latents.columns(0, h.query_latent) if h.query_latent else x, to_queries, flat_queries)
            kernels.matmul(queries.columns(0, h.plain), absorb, absorbed.columns(0, h.latent))
            kernels.take(queries.columns(h.plain, queries.width), absorbed.columns(h.latent, h.key))
            rotate(absorbed.columns(h.latent, h.key), span, tracer)

            (_, attended), (flat_values, values) = per_head(h.latent), per_head(h.value)
            context = cache.context(span, tracer, selected)
            kernels.attend(absorbed, cache.pages, [0] * len(heads), context, scale, attended, sinks)
            kernels.matmul(attended, to_values, values)
            if gate:
                gate(x, values, tracer)
            out = tracer.sum(x, self.hidden)
            kernels.matmul(flat_values, mix, out)
            return out

        return Shard(run, prologue=compress)

    def _load_compression(
        self, loader: Loader, rotate: Rotate, indexer: LoadedIndexer | None
    ) -> Callable[[Rows, int, Tracer], Rows]:
        """The row-local part, which every rank holds whole: from the input to the latents."""
        at, h, widths = self.at, self.heads, self._latents

        def down(name: str, size: int) -> Matrix:
            weights, biases = rows_of((at / name).weight(size, self.hidden)), [(at / name).bias(size)] * self.bias
            return loader.matrix(Linear(weights, biases=biases))

        to_key, key_norm = down("kv_a_proj_with_mqa", h.key), self.norm(at / "kv_a_layernorm", h.latent)
        to_query = down("q_a_proj", h.query_latent) if h.query_latent else None
        query_norm = self.norm(at / "q_a_layernorm", h.query_latent) if h.query_latent else None
        sizes = ((query_norm, h.query_latent), (key_norm, h.latent), (self.rotary_norm, h.rotary))
        norms = [norm.load(width, loader) if norm else None for norm, width in sizes]

        def compress(x: Rows, span: int, tracer: Tracer) -> Rows:
            out = tracer.like(x, sum(widths))
            query, index, key = out.split(h.query_latent, sum(widths[1:3]), h.key)
            if to_query:
                tracer.kernels.matmul(x, to_query, query)
            tracer.kernels.matmul(x, to_key, key)
            for norm, rows in zip(norms, (query, *key.split(h.latent, h.rotary)), strict=True):
                if norm:
                    norm(rows, rows, tracer)
            rotate(key.heads(1, h.key).columns(h.latent, h.key), span, tracer)
            if indexer:
                indexer.prepare(x, index, span, tracer)
            return out

        return compress
