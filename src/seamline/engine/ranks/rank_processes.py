"""This host's rank processes, as its front process holds them: through their parent, which `fork_server` is."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import seamline
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.ranks.channel import Channel, frame
from seamline.engine.settings import CLUSTER_KEY_VARIABLE
from seamline.processes import disown_after_fork, stop_signals_blocked
from seamline.transport.interface import Network
from seamline.transport.status_table import StatusTable

EXIT_SECONDS = 10.0  # for killed ranks to give their memory back
END_SIGNAL = signal.SIGUSR2  # the front's order to the ranks' parent. SIGTERM may come from anyone, and is blocked


class RankProcesses:
    def __init__(self, job: RankConfig, ends: Sequence[Channel], network: Network | None) -> None:
        """`ends` has a channel for each rank, on which it will meet host 0's front. They are closed here."""
        with ExitStack() as handed_over, stop_signals_blocked():
            status_file = os.memfd_create("seamline-board")
            handed_over.callback(os.close, status_file)
            ours, theirs = socket.socketpair()
            self.status_table, self.parent = StatusTable(status_file, job.settings.layout.ranks), Channel(ours)
            sockets = [*(end.socket for end in ends), theirs]
            files = [status_file, *(handed_over.enter_context(each).fileno() for each in sockets)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "seamline.engine.ranks.fork_server", str(os.getpid()), *map(str, files)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # ours is for results
                pass_fds=[*files, network.store_file] if network and network.store_file is not None else files,
                process_group=0,  # a terminal's signals are for the front alone, which then closes the ranks
                env=_environment(),
            )
        self._finalizer = weakref.finalize(self, _stop, self._process)
        disown_after_fork(self, RankProcesses._let_go)
        self.parent.send(frame((job, network, [end.records and end.records.session for end in ends])))

    def status(self) -> int:
        """Wait for the parent to end. Negative for a signal."""
        return self._process.wait()

    def stop(self) -> None:
        _stop(self._process)

    def _let_go(self) -> None:
        """In a forked child, whose exit must leave the parent's ranks alone."""
        self._finalizer.detach()


def _environment() -> dict[str, str]:
    return {
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # the store warns of every address that has no name
        **{name: value for name, value in os.environ.items() if name != CLUSTER_KEY_VARIABLE},
        "PYTHONPATH": _import_path(),
        "OPENBLAS_NUM_THREADS": "1",  # a fork keeps no threads, so NumPy must not start its own on import
    }


def _import_path() -> str:
    """A path on which a fresh interpreter finds the packages that this one runs."""
    folders = [Path(entry).absolute() for entry in sys.path if isinstance(entry, str)]
    home = Path(seamline.__file__).parents[1]
    return os.pathsep.join(map(str, folders if home in folders else [home, *folders]))


def _stop(fork_server: subprocess.Popen[bytes]) -> None:
    """Have the ranks' parent kill them and wait for them, so that not even a zombie remains."""
    fork_server.send_signal(END_SIGNAL)
    fork_server.send_signal(signal.SIGCONT)
    try:
        fork_server.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        fork_server.kill()  # the kernel then kills the ranks
        fork_server.wait()
