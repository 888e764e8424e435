"""Full pages of cache, found by the tokens that lead up to them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from seamline.kernels.operands import PAGE_TOKENS

Key = tuple[int, ...]  # one page's tokens


@dataclass(slots=True, eq=False)
class Node:
    page: int
    key: Key
    siblings: dict[Key, Node]  # its parent's children, or the roots
    children: dict[Key, Node] = field(default_factory=dict)
    holders: int = 0


class PrefixTree:
    """A radix tree whose digits are whole pages, so no node is ever split.

    Whoever holds a node holds the whole path to it, and lets go from the far end. So a node always becomes idle after
    its children, and the node that has been idle longest is a leaf.
    """

    def __init__(self) -> None:
        self._roots: dict[Key, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def idle(self) -> int:
        """How many pages `evict` could give."""
        return len(self._idle)

    def match(self, tokens: Sequence[int], limit: int) -> list[Node]:
        """The longest path that spells a prefix of `tokens[:limit]`."""
        path, children = [], self._roots
        for start in range(0, limit - PAGE_TOKENS + 1, PAGE_TOKENS):
            node = children.get(tuple(tokens[start : start + PAGE_TOKENS]))
            if node is None:
                break
            path.append(node)
            children = node.children
        return path

    def hold(self, node: Node) -> None:
        node.holders += 1
        self._idle.pop(node, None)

    def extend(self, path: list[Node], key: Key, page: int) -> int:
        """Lengthen a held path by one page. Returns the page that the tree keeps: `page`, unless it had one already."""
        siblings = path[-1].children if path else self._roots
        node = siblings.setdefault(key, Node(page, key, siblings))
        self.hold(node)
        path.append(node)
        return node.page

    def release(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None

    def evict(self) -> Node:
        """Give up the least recently used page that nobody holds."""
        node, _ = self._idle.popitem(last=False)
        self.hide(node)
        return node

    def hide(self, node: Node) -> None:
        """Let no match reach `node` or anything after it. Their pages come back by eviction, like any others."""
        if node.siblings.get(node.key) is node:
            del node.siblings[node.key]

    def hide_all(self) -> None:
        self._roots.clear()
