import random
from collections import Counter

import pytest

from seamline.planning.expert_shards import expert_shards, place_experts
from seamline.planning.layout import Layout
from seamline.planning.shards import grain_of


@pytest.mark.parametrize("seed", range(40))
def test_every_column_of_every_expert_is_on_one_rank(seed):
    rng = random.Random(seed)
    first, columns, ranks = rng.randrange(9), rng.choice([1, 40, 72, 512, 768]), rng.randint(1, 12)
    experts = range(first, first + rng.randrange(20))
    parts = rng.choice([ranks, tuple(rng.randint(1, 4) for _ in range(ranks))])
    shards = expert_shards(experts, columns, parts)
    held = Counter((expert, column) for shard in shards for expert in shard.experts for column in shard.columns)
    assert len(shards) == ranks
    assert held == Counter((expert, column) for expert in experts for column in range(columns))
    assert all(shard.columns.start % grain_of(columns) == 0 for shard in shards if shard.columns)


@pytest.mark.parametrize(
    ("experts", "columns"),
    [(32, 512), (128, 768), (64, 1408), (128, 1536), (128, 1856), (256, 2048), (8, 14336)],
    ids=["Granite", "Qwen3-30B", "DeepSeek-V2-Lite", "Qwen3-235B", "Nemotron-3-Nano", "DeepSeek-V3", "Mixtral"],
)
@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 6, 7, 8, 12, 16, 32])
def test_ranks_hold_within_a_fifth_of_each_other(experts, columns, ranks):
    loads = [len(shard.experts) * len(shard.columns) for shard in expert_shards(range(experts), columns, ranks)]
    assert min(loads) >= 0.8 * max(loads)


def test_unequal_ranks_hold_in_proportion_to_their_weights():
    weights = (2, 2, 2, 2, 1, 1, 1, 1)
    shards = expert_shards(range(48), 512, weights)
    assert [len(shard.experts) * len(shard.columns) for shard in shards] == [2048 * weight for weight in weights]


def test_experts_with_columns_enough_are_split_over_all_ranks():
    assert {shard.experts for shard in expert_shards(range(256), 2048, 8)} == {range(256)}


def test_ranks_without_experts_keep_their_place_whatever_was_placed_before():
    """All empty ranges are equal, so a cache that was keyed by the range gave another layout's."""
    for num_experts in (3, 7):
        shards = place_experts(num_experts, 64, Layout(tp_size=10, dwdp_size=10))
        assert [shard.experts.stop for shard in shards] == [min(rank + 1, num_experts) for rank in range(10)]
