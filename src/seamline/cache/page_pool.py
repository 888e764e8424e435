"""Who has which cache page in one DP group. Only numbers live here; the keys and values are with the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from seamline.cache.prefix_tree import Node, PrefixTree
from seamline.cache.snapshots import Snapshots
from seamline.kernels.operands import PAGE_TOKENS

MARK_SPACING = 4  # each snapshot in a prompt is this many times as far from its end as the next


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class Lease:
    """One request's pages, in token order. The first `len(shared)` are the tree's, and are never written again."""

    pages: list[int]
    shared: list[Node]
    cached_tokens: int  # how many were there when the lease began
    restore: int | None = None  # the snapshot of the state after those
    marks: list[int] = field(default_factory=list)  # token counts at which a step should end, for a snapshot
    snapshots: dict[int, int] = field(default_factory=dict)  # slots by token count, until they are shared

    @property
    def own_pages(self) -> int:
        """Those that no other lease holds."""
        return len(self.pages) - sum(node.holders > 1 for node in self.shared)


class PagePool:
    """Each page is free, leased, or idle in the prefix tree. Idle pages are evicted only when none is free.

    A recurrent model's state after a prefix is not in the prefix's pages. Its pool has `snapshots`, and a prefix is
    reused only as far as its last snapshot.
    """

    def __init__(self, pages: int, *, reuse_prefixes: bool, snapshots: Snapshots | None = None) -> None:
        self.pages = pages
        self.reuses_prefixes = reuse_prefixes
        self.snapshots = snapshots
        self._free = list(reversed(range(pages)))  # a stack, so that pages never needed stay untouched in memory
        self._tree = PrefixTree()

    @property
    def idle(self) -> int:
        return self._tree.idle

    @property
    def available(self) -> int:
        return len(self._free) + self._tree.idle

    def cached(self, tokens: Sequence[int], limit: int) -> int:
        """How many of `tokens[:limit]` need no computing."""
        return len(self._resumable(self._tree.match(tokens, limit))) * PAGE_TOKENS

    def pages_needed(self, tokens: Sequence[int], limit: int) -> int:
        """How many of the available pages `lease` would take."""
        return _pages_needed(tokens, self._resumable(self._tree.match(tokens, limit)))

    def lease(self, tokens: Sequence[int], limit: int, spare: int = 0) -> Lease | None:
        """Pages for all of `tokens`, reusing a prefix of at most `limit`; None unless `spare` pages would be left."""
        matched = self._tree.match(tokens, limit)
        shared = self._resumable(matched)
        if _pages_needed(tokens, shared) + spare > self.available:
            return None
        fresh = pages_for(len(tokens)) - len(shared)
        for node in shared:
            self._tree.hold(node)
        pages = [node.page for node in shared] + [self._take() for _ in range(fresh)]
        lease = Lease(pages, shared, len(shared) * PAGE_TOKENS)
        if self.snapshots:
            lease.restore = self.snapshots.use(shared[-1]) if shared else None
            lease.marks = _marks(len(shared), len(matched), (len(tokens) - 1) // PAGE_TOKENS)
        return lease

    def grow(self, lease: Lease) -> bool:
        """Add one page, if there is one."""
        if not self.available:
            return False
        lease.pages.append(self._take())
        return True

    def snapshot(self, lease: Lease, tokens: int) -> int | None:
        """A slot for the state after `tokens`, if those fill whole pages. Off the marks, only the latest is kept."""
        if not self.snapshots or tokens % PAGE_TOKENS:
            return None
        passed = next((at for at in lease.snapshots if at not in lease.marks), None)
        slot = self.snapshots.take() if passed is None else lease.snapshots.pop(passed)
        if slot is not None:
            lease.snapshots[tokens] = slot
        return slot

    def share(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Offer the full pages of `tokens[:computed]` as a prefix. No step in flight may use the lease."""
        if not self.reuses_prefixes:
            return
        for index in range(len(lease.shared), computed // PAGE_TOKENS):
            own, start = lease.pages[index], index * PAGE_TOKENS
            kept = self._tree.extend(lease.shared, tuple(tokens[start : start + PAGE_TOKENS]), own)
            if kept != own:  # another request computed the same page meanwhile
                lease.pages[index] = kept
                self._free.append(own)
        if self.snapshots:
            for at in [at for at in lease.snapshots if at <= computed]:
                self.snapshots.keep(lease.shared[at // PAGE_TOKENS - 1], lease.snapshots.pop(at))

    def retract(self, lease: Lease) -> None:
        """Withdraw all that this lease has offered."""
        for node in lease.shared[lease.cached_tokens // PAGE_TOKENS :]:
            self._tree.hide(node)

    def release(self, lease: Lease) -> None:
        self._free.extend(reversed(lease.pages[len(lease.shared) :]))
        self._tree.release(lease.shared)
        if self.snapshots:
            for slot in lease.snapshots.values():
                self.snapshots.give_back(slot)

    def flush(self) -> None:
        """Forget every prefix. Running requests keep their pages."""
        while self._tree.idle:
            self._free.append(self._evict())
        self._tree.hide_all()

    def _take(self) -> int:
        return self._free.pop() if self._free else self._evict()

    def _evict(self) -> int:
        node = self._tree.evict()
        if self.snapshots:
            self.snapshots.forget(node)
        return node.page

    def _resumable(self, path: list[Node]) -> list[Node]:
        """The longest start of `path` from which a request can go on."""
        length = len(path)
        while self.snapshots and length and path[length - 1] not in self.snapshots:
            length -= 1
        return path[:length]


def _pages_needed(tokens: Sequence[int], shared: Sequence[Node]) -> int:
    """A shared page that another lease holds is not among the available ones, so it costs nothing."""
    return pages_for(len(tokens)) - sum(node.holders > 0 for node in shared)


def _marks(cached: int, matched: int, last: int) -> list[int]:
    """Where later prompts are likely to part from this one. Takes counts of pages, and gives counts of tokens.

    That is where this one parted from an earlier one, and near its end: a chat's next turn keeps nearly all of it, and
    another question after the same preamble most of it. Each mark costs a step, so they thin out towards the start.
    """
    pages, distance = {matched, last}, MARK_SPACING
    while distance < last:
        pages.add(last - distance)
        distance *= MARK_SPACING
    return sorted(count * PAGE_TOKENS for count in pages if count > cached)
