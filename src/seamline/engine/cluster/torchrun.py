"""What torchrun tells the processes that it starts, and the store that its agent keeps.

torchrun counts processes, and the engine counts hosts, since it starts a host's ranks itself. So the first process on
each host stands for that host, and any others have nothing to do. A layout with fewer ranks than torchrun has processes
is not meant for them all: each then has an engine of its own, as in a training job.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from typing import Any

from seamline.engine.preparation.hosts import TORCHRUN, Address
from seamline.engine.settings import resolve_synonyms
from seamline.errors import EngineError, InputError

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")
_KEY = "seamline/port"


def with_torchrun(flags: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """`flags`, with the hosts' flags that they lack. Ends a process that is not the first on its host."""
    if flags.get("nnodes") == 1 or not all(environment.get(name) for name in _VARIABLES):
        return dict(flags)

    def number(name: str, default: int = 0) -> int:
        if not (text := environment.get(name, str(default)).strip()).isdecimal():
            raise InputError(f"The variable {name} cannot be {text!r}. Set a whole number, or give --nnodes 1.")
        return int(text)

    if "nnodes" not in flags and _ranks(flags) < number("WORLD_SIZE"):
        return dict(flags)
    # Schedulers that imitate torchrun set only the four variables, for one process on each host.
    each = max(number("LOCAL_WORLD_SIZE", 1), 1)
    if number("LOCAL_RANK", number("RANK") % each):
        raise SystemExit(0)
    address = Address(environment["MASTER_ADDR"].strip("[]"), number("MASTER_PORT"))
    taken = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return {
        "nnodes": number("GROUP_WORLD_SIZE", number("WORLD_SIZE") // each),
        "node_rank": number("GROUP_RANK", number("RANK") // each),
        "dist_init_addr": f"{TORCHRUN}://{address}" if taken else str(address),
        **flags,
    }


def _ranks(flags: Mapping[str, Any]) -> int:
    sizes = (resolve_synonyms(dict(flags)).get(name) for name in ("tp_size", "pp_size", "dp_size"))
    return prod(size for size in sizes if isinstance(size, int))


class TorchrunAgent:
    """torchrun's agent holds MASTER_PORT. Host 0 therefore takes a free port, and leaves its number with the agent."""

    def __init__(self, address: Address, patience: float) -> None:
        from torch._C._distributed_c10d import TCPStore  # only here, since it is slow to import

        self._address = address
        with self._asking():
            self._store = TCPStore(address.name, address.port, is_master=False, timeout=timedelta(seconds=patience))

    def post(self, port: int) -> None:
        with self._asking():
            self._store.set(_KEY, str(port))

    def port(self) -> int | None:
        """After a restart, this is the last run's until host 0 has posted again."""
        with self._asking():
            return int(self._store.get(_KEY)) if self._store.check([_KEY]) else None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise EngineError(f"torchrun's store at {self._address} does not answer: {error}") from None
