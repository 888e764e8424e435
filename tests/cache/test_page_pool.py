import random

import pytest

from seamline.cache.page_pool import PagePool, pages_for
from seamline.cache.prefix_tree import PrefixTree
from seamline.cache.snapshots import Snapshots
from seamline.kernels.operands import PAGE_TOKENS


def text_of(*pages):
    return [token for page in pages for token in [page] * PAGE_TOKENS]


def cache(pool, tokens):
    lease = pool.lease(tokens, len(tokens))
    pool.snapshot(lease, len(tokens))
    pool.share(lease, tokens, len(tokens))
    pool.release(lease)


@pytest.mark.parametrize("seed", range(30))
def test_no_page_is_lost_or_lent_twice_and_a_hit_holds_its_own_prefix(seed):
    rng, pool = random.Random(seed), PagePool(12, reuse_prefixes=True)
    contents, leases = {}, []
    for _ in range(200):
        tokens = text_of(*rng.choices(range(2), k=rng.randint(0, 4))) + [9] * rng.randint(1, 3)
        prefixes = [tokens[: (index + 1) * PAGE_TOKENS] for index in range(pages_for(len(tokens)))]
        expected, room = pool.cached(tokens, len(tokens)), pool.available
        if lease := pool.lease(tokens, len(tokens)):
            assert lease.cached_tokens == expected
            contents |= list(zip(lease.pages, prefixes, strict=True))[len(lease.shared) :]
            leases.append((lease, tokens, prefixes))
        else:
            assert room < len(prefixes)
        if leases and rng.random() < 0.6:
            lease, tokens, _ = rng.choice(leases)
            pool.share(lease, tokens, rng.randint(0, len(tokens)))
        if leases and rng.random() < 0.6:
            lease, *_ = leases.pop(rng.randrange(len(leases)))
            if rng.random() < 0.1:
                pool.retract(lease)
            pool.release(lease)
        if rng.random() < 0.03:
            pool.flush()

        assert all([contents[page] for page in lease.pages] == prefixes for lease, _, prefixes in leases)
        own = [page for lease, *_ in leases for page in lease.pages[len(lease.shared) :]]
        shared = {node.page for lease, *_ in leases for node in lease.shared}
        assert len({*own, *shared}) == len(own) + len(shared) == pool.pages - pool.available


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
        while tree.idle > 20:
            gone = known.pop(tree.evict().page)
            assert gone not in [prefix[:-1] for prefix in known.values()]


def test_the_prefix_used_longest_ago_is_evicted_first_and_from_its_end():
    pool, old, used = PagePool(4, reuse_prefixes=True), text_of(1, 2), text_of(3, 4)
    for tokens in (used, old, used, text_of(5)):
        cache(pool, tokens)
    assert [pool.cached(tokens, 32) for tokens in (old, used)] == [16, 32]


def test_a_flush_forgets_even_the_prefixes_of_running_requests():
    pool, tokens = PagePool(4, reuse_prefixes=True), text_of(1, 2)
    lease = pool.lease(tokens, 32)
    pool.share(lease, tokens, 32)
    pool.flush()
    assert (pool.cached(tokens, 32), pool.available) == (0, 2)


def test_a_recurrent_prefix_lasts_only_as_long_as_both_its_snapshot_and_its_pages():
    pool = PagePool(8, reuse_prefixes=True, snapshots=Snapshots(range(2)))
    texts = [text_of(page, page) for page in range(3)]
    for tokens in texts:
        cache(pool, tokens)
    assert [pool.cached(tokens, 32) for tokens in texts] == [0, 32, 32]
    assert pool.cached(texts[2], 31) == 0
    pool.release(pool.lease(text_of(*[7] * 8), 0))
    assert [pool.cached(tokens, 32) for tokens in texts] == [0, 0, 0]
    assert pool.snapshots.available == 2
