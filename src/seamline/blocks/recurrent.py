"""What the recurrent mixers share. They need a sequence's rows in order, so a whole DP group shares their heads."""

from abc import ABC
from dataclasses import dataclass

from seamline.blocks.block import Block, Weights, summed
from seamline.blocks.heads import Heads
from seamline.blocks.norm import squares_exchanges
from seamline.planning.declarations import Branch
from seamline.planning.layout import Batch, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement


@dataclass(frozen=True)
class Recurrent(Block, ABC):
    at: Weights
    hidden: int
    heads: Heads

    @property
    def has_state(self) -> bool:
        return True

    @property
    def norms_across_heads(self) -> bool:
        return False

    def declare(self, layout: Layout, numerics: Numerics, batch: Batch) -> Branch:
        ranks = layout.dp_group_ranks
        return Branch(
            self.at.path,
            takes=ranks,
            leaves=Placement(ranks, ranks),
            wire=summed(self.hidden, numerics),
            grains=self.heads.count,
            ordered=True,
            exchanges=squares_exchanges(ranks, self.heads.count) if self.norms_across_heads else (),
        )

    def share(self, layout: Layout, rank: int) -> tuple[range, range, list[int]]:
        return self.heads.share(layout.parts(layout.dp_group_ranks), rank % layout.dp_group_ranks)
