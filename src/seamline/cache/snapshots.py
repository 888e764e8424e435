"""The slots for snapshots of recurrent state. Only slot numbers live here; the ranks do the copying.

A snapshot is a copy of a request's recurrent state after some prefix. A later request with that prefix starts from it.
"""

from collections import OrderedDict

from seamline.cache.prefix_tree import Node


class SnapshotPool:
    """Each slot is free, allocated to a request, or cached under the prefix tree's node at which its prefix ends.

    A cached slot needs no reference count. Ranks run steps in order, and a step restores before it saves. So the next
    owner of a slot overwrites it only after every step that was sent to read it has done so.
    """

    def __init__(self, slots: range) -> None:
        self.num_slots = len(slots)
        self._free = list(reversed(slots))
        self._cached: OrderedDict[Node, int] = OrderedDict()  # least recently used first

    @property
    def num_available(self) -> int:
        """The slots that are free or evictable."""
        return len(self._free) + len(self._cached)

    def __contains__(self, node: Node) -> bool:
        return node in self._cached

    def lookup(self, node: Node) -> int:
        """The slot that is cached under `node`. It becomes the most recently used."""
        self._cached.move_to_end(node)
        return self._cached[node]

    def allocate(self) -> int | None:
        """A free slot, or else the least recently used cached one. None if requests hold them all."""
        if self._free:
            return self._free.pop()
        if self._cached:
            _, slot = self._cached.popitem(last=False)
            return slot
        return None

    def free(self, slot: int) -> None:
        self._free.append(slot)

    def cache(self, node: Node, slot: int) -> None:
        """Hand over an allocated slot, which holds the state after `node`'s prefix."""
        cached_slot = self._cached.setdefault(node, slot)
        if cached_slot != slot:  # another request took the same snapshot
            self.free(slot)

    def evict(self, node: Node) -> None:
        """Free the slot that is cached under `node`, if there is one."""
        if node in self._cached:
            self.free(self._cached.pop(node))
