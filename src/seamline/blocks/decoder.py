"""A decoder is a chain of stages. This is all that a family file builds, and all that the engine knows of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from seamline.blocks.block import Block, Weights
from seamline.blocks.idle_flags import idle_flags
from seamline.blocks.input_embeds import AddFeatures
from seamline.blocks.recurrent import Recurrent
from seamline.blocks.rules import Add, Read, Update
from seamline.blocks.vocabulary import Embedding, Head, Table
from seamline.checkpoint.config import Config
from seamline.checkpoint.digest import are_equal
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.executor.descriptor import FINAL
from seamline.executor.stage import LoadedStage
from seamline.loading.loader import Loader
from seamline.planning.declarations import Declaration, Wire
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import DEFAULT_NUMERICS, Numerics
from seamline.planning.plan import Plan
from seamline.planning.planner import make_plan

__all__ = ["EMBEDDING", "FINAL", "Decoder", "Draft", "Late", "Stage"]

EMBEDDING, HEAD = Weights("model.embed_tokens"), Weights("lm_head")


@dataclass(frozen=True)
class Late:
    """A branch whose output joins that of the stage `stages` further on."""

    block: Block
    stages: int


class Stage:
    """`update(residual, sum(block(read(residual)) for block in blocks))`. By default the update adds."""

    def __init__(self, read: Read | None, *blocks: Block | Late, update: Update | None = None) -> None:
        self.read, self.update = read, update or Add()
        timed = [(block.block, block.stages) if isinstance(block, Late) else (block, 0) for block in blocks]
        self.terms = [(term, delay) for block, delay in timed for term in block.terms()]


@dataclass(frozen=True)
class Draft:
    """A decoder that guesses another's next tokens. Unless it stands alone, some of the target's taps feed it."""

    decoder: Decoder
    taps: tuple[int, ...] = ()
    own_tap: int = 0  # which stands in for them after its first guess
    given: int = 0  # the width of the rows that it is given


class Decoder:
    def __init__(
        self,
        c: Config,
        layer: Callable[[int, Weights], Iterable[Stage]],
        final_read: Callable[[Weights], Read],
        *,
        layers: int | None = None,
        embedding: Update | None = None,
        logit_scale: float = 1.0,
        name_map: WeightNameMap | None = None,
        embedding_at: Weights | None = None,
        head: Table | None = None,
        borrowed: tuple[type[Block], ...] = (),
        features: int = 0,
        next_n: Callable[[Decoder], Draft] | None = None,
    ) -> None:
        """`layer(i, at)` lists the stages of layer i, whose weights lie under `at`.

        A picture brings so many `features`, which join the residual after the embedding and after the first layers.
        `next_n` describes the checkpoint's own draft layer, given this decoder. A draft has `borrowed` some kinds of
        block from its target, weights and all.
        """
        self.hidden, self.vocabulary = c.size("hidden_size"), c.size("vocab_size")
        self.context_length = c.context_length
        self.layers = layers or c.size("num_hidden_layers")
        input_at, output_at = _ends(c, name_map)
        self.tied = input_at == output_at
        self.name_map, self.features, self._borrowed = name_map, features, borrowed
        self.next_n = partial(next_n, self) if next_n else None
        self.embedding = Embedding(Table(embedding_at or input_at, self.vocabulary, self.hidden))
        self.head = Head(head or Table(output_at, self.vocabulary, self.hidden), logit_scale)
        self.stages: list[tuple[int, Stage]] = [
            (0, Stage(None, self.embedding, update=embedding)),
            *((i, stage) for i in range(self.layers) for stage in layer(i, Weights(f"model.layers.{i}"))),
            (self.layers, Stage(final_read(Weights("model.norm")), self.head)),
        ]
        ends = [self.stages[0][1], *dict(self.stages[:-1]).values()]
        for which, stage in zip(range(features), ends, strict=False):
            stage.update = AddFeatures(self.hidden, which, features)
        streams, side = map(max, zip(*(stage.update.room for _, stage in self.stages), strict=True))
        self._residual = Wire(streams * self.hidden + side)
        self.tapped = streams * self.hidden  # the width of the hidden state between layers
        self._refuse_needs_that_nothing_meets()

    def _refuse_needs_that_nothing_meets(self) -> None:
        given = set()
        for stage in self.declare(Layout(), DEFAULT_NUMERICS, Batch.WHOLE):
            for branch in stage.branches:
                if branch.needs and branch.needs not in given:
                    raise CheckpointError(
                        f"By the config, {stage.name} reuses {branch.needs.name} that no earlier layer makes. "
                        "Correct config.json."
                    )
                given.add(branch.gives)

    @property
    def blocks(self) -> Iterator[Block]:
        return (block for _, stage in self.stages for block, _ in stage.terms)

    @property
    def recurrent(self) -> bool:
        """Whether a request carries state beside its cache pages."""
        return any(block.has_state for block in self.blocks)

    @property
    def scans(self) -> bool:
        """Whether some of that state cannot forget a token that it has seen. A window's ring can."""
        return any(isinstance(block, Recurrent) for block in self.blocks)

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> list[Declaration]:
        declarations = []
        for layer, stage in self.stages:
            branches = tuple(
                replace(block.declare(layout, numerics, batch), joins_after=delay) for block, delay in stage.terms
            )
            inner = stage.read and layer < self.layers
            name = f"layers.{layer}.{branches[0].name.removesuffix('.experts')}" if inner else branches[0].name
            declarations.append(
                Declaration(
                    name,
                    layer,
                    Wire(stage.read.width(self.hidden)) if stage.read else None,
                    branches,
                    plain_read=not stage.read or stage.read.plain,
                    plain_update=stage.update.plain,
                    selects=layer == self.layers,
                    residual=self._residual,
                    tapped=self.tapped,
                )
            )
        return declarations

    def plan(self, layout: Layout, numerics: Numerics = DEFAULT_NUMERICS) -> Plan:
        return make_plan(partial(self.declare, layout, numerics), layout, numerics)

    def idle_flags(self, layout: Layout, numerics: Numerics = DEFAULT_NUMERICS) -> list[str]:
        return idle_flags(list(self.blocks), layout, numerics)

    def load(
        self, plan: Plan, rank: int, loader: Loader, lender: Loader | None = None
    ) -> Iterator[tuple[int, LoadedStage]]:
        """The stages of one rank of a replica, by their index in the plan. What is borrowed comes from `lender`."""

        def source(block: Block) -> Loader:
            return lender if lender and isinstance(block, self._borrowed) else loader

        part, within = divmod(rank, plan.layout.tp_size)
        for index, (_, stage) in enumerate(self.stages):
            if plan.parts[index] == part:
                read = stage.read.load(stage.read.width(self.hidden), loader) if stage.read else None
                shards = tuple(block.load(plan.layout, within, source(block)) for block, _ in stage.terms)
                yield index, LoadedStage(read, shards, stage.update.load(self.hidden, loader), stage.update.after_tap)


def _ends(c: Config, name_map: WeightNameMap | None) -> tuple[Weights, Weights]:
    """Where the embedding and the head lie. As in transformers, a tie holds unless the files have two that differ."""
    if not c.flag("tie_word_embeddings", default=False):
        return EMBEDDING, HEAD
    views = c.views(name_map or WeightNameMap())
    embedding, head = views.get(f"{EMBEDDING}.weight"), views.get(f"{HEAD}.weight")
    if head and not embedding:
        return HEAD, HEAD
    if head and embedding and not are_equal(embedding.stored, head.stored):
        return EMBEDDING, HEAD
    return EMBEDDING, EMBEDDING
