"""Heads, and how ranks share them."""

from dataclasses import dataclass

from seamline.checkpoint.config import Config
from seamline.errors import CheckpointError
from seamline.planning.shards import Parts, share


@dataclass(frozen=True)
class Heads:
    """Heads of one width, in equal groups that each share one more thing: a key and value, or Mamba's B and C."""

    count: int
    groups: int
    width: int

    def __post_init__(self) -> None:
        if self.count % self.groups or not self.width:
            raise CheckpointError(
                f"The config has {self.count} heads, {self.width} wide, in {self.groups} groups. "
                "The groups must be equal and the heads not empty: correct config.json."
            )

    @classmethod
    def read(cls, c: Config) -> "Heads":
        """Attention heads."""
        count = c.size("num_attention_heads")
        width = c.size("head_dim", default=c.size("hidden_size") // count)
        return cls(count, c.size("num_key_value_heads", default=count), width)

    def share(self, ranks: Parts, index: int) -> tuple[range, range, list[int]]:
        """One rank's heads, the groups that they need (which other ranks may copy), and each head's among those."""
        heads, size = share(self.count, ranks, index), self.count // self.groups
        groups = range(heads[0] // size, heads[-1] // size + 1) if heads else range(0)
        return heads, groups, [head // size - groups.start for head in heads]

    def groups_begun_by(self, heads: range) -> range:
        """The groups whose first head is among these. Over all ranks, each group is met once."""
        size = self.count // self.groups
        return range(-(-heads.start // size), -(-heads.stop // size))
