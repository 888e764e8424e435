"""Runs one script on every rank of a transport. A script is a generator of the ops that its rank should run."""

import threading
from itertools import combinations

import torch

from seamline.kernels.operands import Rows
from seamline.transport.distributed import DistributedTransport
from seamline.transport.interface import Route, Topology
from seamline.transport.process_groups import ProcessGroups
from seamline.transport.shared_memory import SharedMemoryTransport, SharedRegion, Waiting
from seamline.transport.status_table import StatusTable

MAILBOXES = ["local", "shm", "shm-crowded"]
TRANSPORTS = [*MAILBOXES, "gloo"]
WAITING = {"local": Waiting.GIVE_UP, "shm": Waiting.SPIN, "shm-crowded": Waiting.YIELD}
DEAD = 77  # fills whatever no exchange may touch


class StuckError(Exception):
    pass


class World:
    def __init__(self, kind, ranks, message_bytes=1 << 20, groups=()):
        self.kind, self.ranks = kind, ranks
        self.everyone = tuple(range(ranks))
        self.topology = Topology(ranks, (self.everyone, *groups), message_bytes)
        self.status_table = StatusTable.create(ranks)
        self.shared = ProcessGroups(self.topology) if kind == "gloo" else SharedRegion(self.topology)

    @classmethod
    def with_pairs(cls, kind, ranks, message_bytes=1 << 20):
        return cls(kind, ranks, message_bytes, combinations(range(ranks), 2))

    def route(self, label="test", lane=0):
        return Route(self.everyone, lane, label)

    def connect(self, rank):
        if self.kind == "gloo":
            return DistributedTransport(self.shared, rank, self.status_table.rank_status(rank))
        return SharedMemoryTransport(self.shared, rank, self.status_table.rank_status(rank), WAITING[self.kind])

    def run(self, script):
        if self.kind == "local":
            self._in_turns(script)
        else:
            self._on_threads(script)

    def _in_turns(self, script):
        def turns(ops):
            for op in ops:
                while op() is False:
                    yield True

        transports = [self.connect(rank) for rank in self.everyone]
        running = [turns(script(rank, transport)) for rank, transport in enumerate(transports)]
        while running:
            before = len(running), [transport.moves for transport in transports]
            running = [rank for rank in running if next(rank, False)]
            if before == (len(running), [transport.moves for transport in transports]):
                raise StuckError

    def _on_threads(self, script):
        errors, transports = [], []
        ended = threading.Semaphore(0)

        def main(rank):
            try:
                transports.append(transport := self.connect(rank))
                for op in script(rank, transport):
                    assert op() is not False
            except BaseException as error:
                errors.append(error)
            ended.release()

        for rank in self.everyone:
            threading.Thread(target=main, args=[rank], daemon=True).start()
        for _ in self.everyone:
            if not ended.acquire(timeout=60):
                raise StuckError
            if errors:
                raise errors[0]
        for transport in transports:
            transport.close()


def both(transfer):
    return transfer.start, transfer.wait


def buffer(capacity, width, dtype=torch.float32, strided=False):
    margin = 3 * strided
    data = torch.full((capacity, width + 2 * margin), DEAD, dtype=dtype)[:, margin : margin + width]
    return Rows(data, torch.zeros((), dtype=torch.int32))


def put(rows, values):
    rows.data.fill_(DEAD)
    rows.data[: len(values)] = values
    rows.count.fill_(len(values))
    return rows


def holds(rows, values):
    """Whether the first rows are `values`, and neither the dead rows nor a strided buffer's margins were written."""
    whole = rows.data._base.clone()
    mirror = whole.as_strided(rows.data.shape, rows.data.stride(), rows.data.storage_offset())
    mirror[: len(values)] = DEAD
    return torch.equal(rows.data[: len(values)], values) and bool((whole == DEAD).all())


def drawn(*key, rows, width, dtype=torch.float32):
    """Small integers that depend on `key` alone. Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return torch.randint(0, 50, (rows, width), generator=generator).to(dtype)


def strided_edges(members):
    return torch.zeros(members + 1, 2, dtype=torch.int32)[:, 0]


def set_counts(edges, counts):
    edges[1:] = torch.tensor(counts).cumsum(0)
    return edges.tolist()
