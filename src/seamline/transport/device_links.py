"""Collectives between processes, on the backend that PyTorch has for their device: NCCL for CUDA, Gloo for CPUs.

NCCL runs a collective on a stream of its own, and waiting for it only orders the computing stream after that one. The
host goes on, so both can be captured in a graph. These are PyTorch's functional collectives, which it can also compile.
"""

from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from seamline.planning.declarations import Collective
from seamline.transport.interface import Route
from seamline.transport.network_interfaces import keep_to
from seamline.transport.padded import Arrival, Links, PaddedTransport
from seamline.transport.process_groups import ProcessGroups
from seamline.transport.status_table import RankStatus

PATIENCE = timedelta(days=20)  # it is for the engine's watchdog to say when a step is stuck

_functional = torch.ops._c10d_functional


def connect_device(
    rendezvous: ProcessGroups, rank: int, device: str, index: int, rank_status: RankStatus
) -> PaddedTransport:
    """Make the `index`th device of its kind this process's own, and join the replica's other ranks."""
    if device != "cpu":
        torch.accelerator.set_device_index(index)
    keep_to(rendezvous.address)
    return PaddedTransport(DeviceLinks(rendezvous, rank, device, rank_status))


class DeviceLinks(Links):
    """It takes the process's default group, so it is for ranks in processes of their own."""

    def __init__(self, rendezvous: ProcessGroups, rank: int, device: str, rank_status: RankStatus) -> None:
        self._rank, self._rank_status = rank, rank_status
        backend, store, topology = dist.get_default_backend_for_device(device), rendezvous.store(), rendezvous.topology
        dist.init_process_group(backend, store=store, rank=rank, world_size=topology.ranks, timeout=PATIENCE)
        groups = {ranks: dist.new_group(list(ranks), PATIENCE) for ranks in sorted(set(topology.groups))}
        self._groups = {ranks: group for ranks, group in groups.items() if rank in ranks}
        if backend == "gloo":  # NCCL's peers know each other by a random id from the store
            for ranks, group in self._groups.items():
                rendezvous.vouch(group, ranks)
        self._names = {ranks: group.group_name for ranks, group in self._groups.items()}

    def start(self, collective: Collective, route: Route, x: Tensor) -> Arrival:
        wait = self._start(collective, route.ranks, x)
        if torch.compiler.is_compiling():
            return wait

        def arrival() -> Tensor | None:
            self._rank_status.wait_at(f'"{route.label}"')
            result = wait()
            self._rank_status.go_on()
            return result

        return arrival

    def close(self) -> None:
        dist.destroy_process_group()

    def _start(self, collective: Collective, ranks: tuple[int, ...], x: Tensor) -> Arrival:
        members, name = len(ranks), self._names[ranks]
        match collective:
            case Collective.ALL_REDUCE:
                # In place it saves two copies, but the compiler takes only the pure form.
                reduce = _functional.all_reduce if torch.compiler.is_compiling() else _functional.all_reduce_
                result = reduce(x, "sum", name)
            case Collective.REDUCE_SCATTER:
                result = _functional.reduce_scatter_tensor(x, "sum", members, name)
            case Collective.ALL_GATHER:
                result = _functional.all_gather_into_tensor(x, members, name)
            case Collective.ALL_TO_ALL:
                shares = [len(x) // members] * members
                result = _functional.all_to_all_single(x, shares, shares, name)
            case Collective.SEND:
                group = self._groups[ranks]
                work = group.send([x], 1, 0) if self._rank == ranks[0] else group.recv([x], 0, 0)
                return lambda: (work.wait(), x)[1]
        return partial(_functional.wait_tensor, result)
