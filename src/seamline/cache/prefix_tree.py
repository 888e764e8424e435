"""The prefix cache's index: a radix tree that maps token prefixes to the full pages that hold their keys and values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from seamline.kernels.operands import PAGE_TOKENS

PageKey = tuple[int, ...]  # one page's tokens


@dataclass(slots=True, eq=False)
class Node:
    """One full page. The path from a root to it spells the prefix that ends with this page."""

    page: int
    key: PageKey
    siblings: dict[PageKey, Node]  # its parent's children, or the roots
    children: dict[PageKey, Node] = field(default_factory=dict)
    ref_count: int = 0  # the requests that use it


class PrefixTree:
    """A radix tree with one whole page on each edge, so no node is ever split.

    A request references the whole path to a node, and releases it from the deepest node up. So a node always becomes
    evictable after its children, and the least recently used evictable node is a leaf.
    """

    def __init__(self) -> None:
        self._roots: dict[PageKey, Node] = {}
        self._evictable: OrderedDict[Node, None] = OrderedDict()  # least recently used first

    @property
    def num_evictable(self) -> int:
        """The pages that no request references."""
        return len(self._evictable)

    def match(self, tokens: Sequence[int], limit: int) -> list[Node]:
        """The longest path that spells a prefix of `tokens[:limit]`."""
        path = []
        children = self._roots
        for start in range(0, limit - PAGE_TOKENS + 1, PAGE_TOKENS):
            key = tuple(tokens[start : start + PAGE_TOKENS])
            node = children.get(key)
            if node is None:
                break
            path.append(node)
            children = node.children
        return path

    def acquire(self, node: Node) -> None:
        """Add a reference, which protects the node from eviction."""
        node.ref_count += 1
        self._evictable.pop(node, None)

    def extend(self, path: list[Node], key: PageKey, page: int) -> int:
        """Append a node to an acquired path, and acquire it.

        Returns the page that the tree keeps for `key`. That is `page`, unless the tree already had one.
        """
        siblings = path[-1].children if path else self._roots
        node = siblings.setdefault(key, Node(page, key, siblings))
        self.acquire(node)
        path.append(node)
        return node.page

    def release(self, path: Sequence[Node]) -> None:
        """Drop one reference from each node of an acquired path."""
        for node in reversed(path):
            node.ref_count -= 1
            if node.ref_count == 0:
                self._evictable[node] = None

    def evict(self) -> Node:
        """Remove the least recently used node that no request references."""
        node, _ = self._evictable.popitem(last=False)
        self.detach(node)
        return node

    def detach(self, node: Node) -> None:
        """Keep `match` from reaching `node` and its descendants. Eviction frees their pages later, like any others."""
        if node.siblings.get(node.key) is node:
            del node.siblings[node.key]

    def detach_all(self) -> None:
        self._roots.clear()
