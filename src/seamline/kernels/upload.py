"""Sends a step's small arrays to a device, without making the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Arrays of int32 or float32 travel in one copy, and arrive flat.

    The host may be steps ahead of the device, so each copy has pinned memory of its own. PyTorch hands that out
    again only once the copy has run.
    """
    sizes = [array.size for array in arrays]
    pinned = device.type not in ("cpu", "meta")
    staged = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=pinned)
    np.concatenate([array.ravel().view(np.int32) for array in arrays], out=staged.numpy())
    parts = staged.to(device, non_blocking=True).split(sizes)
    return [
        part.view(torch.float32) if array.dtype == np.float32 else part
        for array, part in zip(arrays, parts, strict=True)
    ]
