import random

import pytest

from seamline.cache.page_pool import PagePool, pages_for
from seamline.cache.prefix_tree import PrefixTree
from seamline.cache.snapshots import SnapshotPool
from seamline.kernels.operands import PAGE_TOKENS


def text_of(*pages):
    return [token for page in pages for token in [page] * PAGE_TOKENS]


def cache(pool, tokens):
    allocation = pool.allocate(tokens, len(tokens))
    pool.allocate_snapshot(allocation, len(tokens))
    pool.publish_prefix(allocation, tokens, len(tokens))
    pool.free(allocation)


@pytest.mark.parametrize("seed", range(30))
def test_no_page_is_lost_or_allocated_twice_and_a_hit_holds_its_own_prefix(seed):
    rng, pool = random.Random(seed), PagePool(12, reuse_prefixes=True)
    contents, allocations = {}, []
    for _ in range(200):
        tokens = text_of(*rng.choices(range(2), k=rng.randint(0, 4))) + [9] * rng.randint(1, 3)
        prefixes = [tokens[: (index + 1) * PAGE_TOKENS] for index in range(pages_for(len(tokens)))]
        expected, room = pool.num_cached_tokens(tokens, len(tokens)), pool.num_available
        if allocation := pool.allocate(tokens, len(tokens)):
            assert allocation.num_cached_tokens == expected
            contents |= list(zip(allocation.pages, prefixes, strict=True))[len(allocation.prefix) :]
            allocations.append((allocation, tokens, prefixes))
        else:
            assert room < len(prefixes)
        if allocations and rng.random() < 0.6:
            allocation, tokens, _ = rng.choice(allocations)
            pool.publish_prefix(allocation, tokens, rng.randint(0, len(tokens)))
        if allocations and rng.random() < 0.6:
            allocation, *_ = allocations.pop(rng.randrange(len(allocations)))
            if rng.random() < 0.1:
                pool.unpublish_prefix(allocation)
            pool.free(allocation)
        if rng.random() < 0.03:
            pool.flush()

        assert all([contents[page] for page in allocation.pages] == prefixes for allocation, _, prefixes in allocations)
        own = [page for allocation, *_ in allocations for page in allocation.pages[len(allocation.prefix) :]]
        shared = {node.page for allocation, *_ in allocations for node in allocation.prefix}
        assert len({*own, *shared}) == len(own) + len(shared) == pool.num_pages - pool.num_available


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_finds_the_longest_prefix_that_it_has_and_evicts_only_leaves(seed):
    rng, tree, known = random.Random(seed), PrefixTree(), {}
    for page in range(0, 1000, 5):
        digits = tuple(rng.choices(range(3), k=rng.randint(1, 5)))
        limit = rng.randint(0, len(digits) * PAGE_TOKENS)
        reach = [digits[: index + 1] for index in range(limit // PAGE_TOKENS)]
        assert [known[node.page] for node in tree.match(text_of(*digits), limit)] == [
            prefix for prefix in reach if prefix in known.values()
        ]
        path = []
        for index, digit in enumerate(digits):
            known[tree.extend(path, tuple(text_of(digit)), page + index)] = digits[: index + 1]
        tree.release(path)
        while tree.num_evictable > 20:
            gone = known.pop(tree.evict().page)
            assert gone not in [prefix[:-1] for prefix in known.values()]


def test_the_prefix_used_longest_ago_is_evicted_first_and_from_its_end():
    pool, old, used = PagePool(4, reuse_prefixes=True), text_of(1, 2), text_of(3, 4)
    for tokens in (used, old, used, text_of(5)):
        cache(pool, tokens)
    assert [pool.num_cached_tokens(tokens, 32) for tokens in (old, used)] == [16, 32]


def test_a_flush_forgets_even_the_prefixes_of_running_requests():
    pool, tokens = PagePool(4, reuse_prefixes=True), text_of(1, 2)
    allocation = pool.allocate(tokens, 32)
    pool.publish_prefix(allocation, tokens, 32)
    pool.flush()
    assert (pool.num_cached_tokens(tokens, 32), pool.num_available) == (0, 2)


def test_a_recurrent_prefix_lasts_only_as_long_as_both_its_snapshot_and_its_pages():
    pool = PagePool(8, reuse_prefixes=True, snapshots=SnapshotPool(range(2)))
    texts = [text_of(page, page) for page in range(3)]
    for tokens in texts:
        cache(pool, tokens)
    assert [pool.num_cached_tokens(tokens, 32) for tokens in texts] == [0, 32, 32]
    assert pool.num_cached_tokens(texts[2], 31) == 0
    pool.free(pool.allocate(text_of(*[7] * 8), 0))
    assert [pool.num_cached_tokens(tokens, 32) for tokens in texts] == [0, 0, 0]
    assert pool.snapshots.num_available == 2
