"""Sparse attention's indexers: a small attention of their own, whose scores choose the keys that a row will see."""

from collections.abc import Callable
from dataclasses import dataclass

from seamline.blocks.block import Weights
from seamline.blocks.key_cache import KeyCache
from seamline.blocks.norm import NormAt
from seamline.blocks.rope import Rope
from seamline.errors import CheckpointError
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Rows, Selection
from seamline.loading.loader import Linear, Loader, Role, rows_of
from seamline.planning.declarations import Passed, Wire
from seamline.planning.shards import scaled

INDICES = "sparse indices"
MOST_SELECTED = 1 << 16


@dataclass(frozen=True)
class LoadedIndexer:
    prepare: Callable[[Rows, Rows, int, Tracer], None]  # row-local: from x to what the indexer needs of a row
    choose: Callable[[Rows, Rows, int, Tracer], Rows]  # from its queries' input and all the group's new entries


@dataclass(frozen=True)
class Indexer:
    at: Weights
    heads: int
    width: int
    selection: Selection
    rope: Rope

    def __post_init__(self) -> None:
        if self.selection.units * self.selection.block > MOST_SELECTED:
            raise CheckpointError(f"The config's sparse attention chooses over {MOST_SELECTED} tokens. Correct it.")
        if self.rope.width > self.width or self.width % 2:
            raise CheckpointError(
                f"The config's index heads are {self.width} wide, but must be even and hold a rope of "
                f"{self.rope.width}. Correct config.json."
            )

    def _load_search(self, heads: int, loader: Loader) -> Callable[[Rows, Rows | None, Rows, int, Tracer], Rows]:
        cache = KeyCache(loader, 1, (self.width, self.width), in_keys=True)
        loader.attends(cache.pages, heads)

        def search(queries: Rows, weights: Rows | None, keys: Rows, span: int, tracer: Tracer) -> Rows:
            lists, most = 1 if weights else heads, self.selection.most
            out = tracer.like(queries, lists * most, "int32")
            cache.store(keys, tracer)
            context = cache.context(span, tracer)
            tracer.kernels.select(queries, weights, cache.pages, context, self.selection, out.heads(lists, most))
            return out

        return search


@dataclass(frozen=True)
class TokenIndexer(Indexer):
    """DeepSeek's (DSA): one list for all attention heads, so every rank computes it whole.

    If its selection is of blocks, a block's key is a gated mean of its tokens' keys. Queries are made from a query
    latent with the heads' weights after it.
    """

    eps: float = 1e-6
    rope_last: bool = False
    pooled: bool = False

    @property
    def entry(self) -> int:
        """What a token brings to the cache."""
        return self.width * (2 if self.pooled else 1)

    @property
    def passed(self) -> Passed:
        return Passed(INDICES, Wire(self.selection.most, "int32"))

    def load(self, hidden: int, latent: int, loader: Loader) -> LoadedIndexer:
        at, width, block = self.at, self.width, self.selection.block
        parts = [(at / "weights_proj").weight(self.heads, hidden), (at / "wk").weight(width, hidden)]
        parts += [(at / "index_kpool_compress_gate").itself(width, hidden)] * self.pooled
        from_input = loader.matrix(Linear(rows_of(*parts), role=Role.SENSITIVE))
        from_latent = loader.matrix(
            Linear(rows_of((at / "wq_b").weight(self.heads * width, latent)), role=Role.SENSITIVE)
        )
        weight, bias = loader.vector((at / "k_norm").weight(width)), loader.vector((at / "k_norm").bias(width))
        rotate, turned = self.rope.load(loader), width - self.rope.width if self.rope_last else 0
        search = self._load_search(self.heads, loader)
        if self.pooled:
            latest = KeyCache(loader, 1, (2 * width, width), window=block, in_keys=True)
            places = loader.vector((at / "index_kpool_compress_ape").itself(block, width))

        def prepare(x: Rows, out: Rows, span: int, tracer: Tracer) -> None:
            tracer.kernels.matmul(x, from_input, out)
            key = out.columns(self.heads, self.heads + width)
            tracer.kernels.layer_norm(key, weight, bias, self.eps)
            rotate(key.heads(1, width).columns(turned, width), span, tracer)

        def choose(source: Rows, entries: Rows, span: int, tracer: Tracer) -> Rows:
            # The positive factors that the paper puts on all scores change no choice, and are left out.
            (query_latent, weights), keys = source.split(latent, self.heads), entries
            queries = tracer.like(source, self.heads * width)
            tracer.kernels.matmul(query_latent, from_latent, queries)
            rotate(queries.heads(self.heads, width).columns(turned, width), span, tracer)
            if self.pooled:
                keys = tracer.like(entries, width)
                latest.store(entries, tracer)
                tracer.kernels.pool(latest.pages, latest.context(tracer.layout.dp_group_ranks, tracer), places, keys)
            return search(queries.heads(self.heads, width), weights, keys, span, tracer)

        return LoadedIndexer(prepare, choose)


@dataclass(frozen=True)
class BlockIndexer(Indexer):
    """MiniMax's: one head and one list of blocks for each key and value head."""

    norm: NormAt

    def load(self, hidden: int, own: range, loader: Loader) -> LoadedIndexer:
        at, width = self.at, self.width
        pieces = (at / "q_proj").weight(self.heads * width, hidden).along(0, scaled(own, width))
        to_queries = loader.matrix(Linear(rows_of(pieces), role=Role.SENSITIVE))
        to_key = loader.matrix(Linear(rows_of((at / "k_proj").weight(width, hidden)), role=Role.SENSITIVE))
        query_norm, key_norm = (self.norm(at / name).load(width, loader) for name in ("q_norm", "k_norm"))
        rotate, search = self.rope.load(loader), self._load_search(len(own), loader)

        def prepare(x: Rows, out: Rows, span: int, tracer: Tracer) -> None:
            tracer.kernels.matmul(x, to_key, out)
            key_norm(out, out, tracer)
            rotate(out.heads(1, width), span, tracer)

        def choose(x: Rows, entries: Rows, span: int, tracer: Tracer) -> Rows:
            flat = tracer.like(x, len(own) * width)
            queries = flat.heads(len(own), width)
            tracer.kernels.matmul(x, to_queries, flat)
            query_norm(queries, queries, tracer)
            rotate(queries, span, tracer)
            return search(queries, None, entries, span, tracer).heads(len(own), self.selection.most)

        return LoadedIndexer(prepare, choose)
