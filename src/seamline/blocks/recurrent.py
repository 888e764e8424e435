"""What the recurrent mixers have in common. They need a sequence's rows in order, so CP cannot deal the rows out.

Instead, all the ranks of a DP group divide the heads.
"""

from abc import ABC
from dataclasses import dataclass

from seamline.blocks.block import Block, WeightPath, addend_wire
from seamline.blocks.cross_rank_norm import declare_norms
from seamline.blocks.heads import Heads, HeadShard
from seamline.planning.declarations import Branch
from seamline.planning.layout import BatchKind, Layout
from seamline.planning.numerics import Numerics
from seamline.planning.placement import Placement
from seamline.planning.shards import shares
from seamline.planning.shared_work import Partition, SharedWork


@dataclass(frozen=True)
class Recurrent(Block, ABC):
    at: WeightPath
    hidden: int
    heads: Heads

    @property
    def has_state(self) -> bool:
        return True

    @property
    def norms_across_heads(self) -> bool:
        return False

    def declare(self, layout: Layout, numerics: Numerics, batch: BatchKind) -> Branch:
        num_ranks = layout.dp_group_ranks
        shared_work: tuple[SharedWork, ...] = ()
        if self.norms_across_heads:
            heads = Partition(self.heads.count, shares(self.heads.count, layout.parts(num_ranks)))
            shared_work = (declare_norms(num_ranks, heads),)
        return Branch(
            self.at.path,
            takes=num_ranks,
            leaves=Placement(num_ranks, addends=num_ranks),
            wire=addend_wire(self.hidden, numerics),
            grains=self.heads.count,
            ordered=True,
            shared_work=shared_work,
        )

    def head_shard(self, layout: Layout, rank: int) -> HeadShard:
        return self.heads.shard(layout.parts(layout.dp_group_ranks), rank % layout.dp_group_ranks)
