"""Static buffers for one microbatch.

Ops run in the order in which they were traced, so a buffer that is free at some point of the trace is free at that
point of every replay. A deep model thus needs no more buffers than a shallow one.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


class Workspace:
    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self._buffers: dict[tuple[int, str], list[Tensor]] = {}
        self._taken: set[int] = set()

    def take(self, capacity: int, width: int, dtype: str) -> Tensor:
        """A buffer [capacity, width] with any content. On a CPU, rows that are never live cost address space only."""
        size = capacity * width
        alike = self._buffers.setdefault((size, dtype), [])
        buffer = next((buffer for buffer in alike if _address(buffer) not in self._taken), None)
        if buffer is None:
            buffer = torch.empty(max(size, 1), dtype=getattr(torch, dtype), device=self._device)
            alike.append(buffer)
        self._taken.add(_address(buffer))
        return buffer[:size].view(capacity, width)

    def keep_only(self, views: Iterable[Tensor]) -> None:
        """Free every buffer that none of `views` looks into."""
        self._taken &= {_address(view) for view in views}


def _address(view: Tensor) -> int:
    return view.untyped_storage().data_ptr()
