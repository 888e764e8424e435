"""Asks PyTorch which devices there are. As a script, with a kind and a count, it prints the answer as JSON."""

import json
import sys

import torch


def free_bytes(kind: str, most: int) -> list[int | None] | None:
    """For the first devices of a kind, or None if PyTorch knows no such kind. One that uses the host's has None."""
    try:
        torch.device(kind)
    except RuntimeError:
        return None
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != kind:
        return []
    module, count = torch.get_device_module(kind), min(most, torch.accelerator.device_count())
    module.empty_cache()  # of an engine that this process has run before
    return [module.mem_get_info(index)[0] if hasattr(module, "mem_get_info") else None for index in range(count)]


if __name__ == "__main__":
    print(json.dumps(free_bytes(sys.argv[1], int(sys.argv[2]))))
