from itertools import product

from seamline.planning.shards import column_share, grain_of, scaled, share, shares

WIDTHS = [1, 15, 16, 72, 100, 576, 1536, 18433]


def test_shares_tile_the_units_and_differ_by_at_most_one():
    for units, parts in product(range(20), range(1, 12)):
        cut = shares(units, parts)
        assert [unit for each in cut for unit in each] == list(range(units))
        assert len(cut) == parts
        assert len(cut[0]) - len(cut[-1]) in (0, 1)


def test_weighted_shares_follow_their_weights():
    assert shares(12, (1, 3, 2)) == (range(2), range(2, 8), range(8, 12))


def test_ranks_beyond_the_units_get_empty_shares():
    assert [list(share(2, 4, index)) for index in range(4)] == [[0], [1], [], []]


def test_column_shares_tile_the_columns_and_begin_on_grains():
    for columns, parts in product(WIDTHS, (1, 2, 3, 7, 64)):
        cut = [column_share(columns, parts, index) for index in range(parts)]
        assert [column for each in cut for column in each] == list(range(columns))
        assert all(each.start % grain_of(columns) == 0 for each in cut if each)


def test_units_scale_to_their_columns():
    assert scaled(range(2, 5), 8, offset=100) == range(116, 140)
