"""What errors call an engine's processes, and how they say that one has died."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from seamline.engine.cluster.host_link import HostLink
from seamline.engine.preparation.hosts import host_of, ranks_on
from seamline.engine.ranks.channel import Exited
from seamline.engine.settings import Settings


@dataclass(frozen=True)
class ProcessNames:
    settings: Settings
    links: Mapping[int, HostLink]  # to each host but 0

    def rank(self, rank: int) -> str:
        return f"rank {rank}{self._on(host_of(self.settings, rank))}"

    def parent(self, host: int) -> str:
        first, *others = ranks_on(self.settings, host)
        return f"the parent process of rank {first}{f' to rank {others[-1]}' if others else ''}{self._on(host)}"

    def describe_exit(self, host: int, exited: Exited) -> str:
        who = self.parent(host) if exited.rank is None else self.rank(exited.rank)
        return f"The engine stopped: {who} {_cause(exited.status)}."

    def _on(self, host: int) -> str:
        return f" on {self.links.get(host, 'host 0')}" if self.links else ""


def _cause(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = " (if nobody sent it, the machine may have run out of memory)" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
