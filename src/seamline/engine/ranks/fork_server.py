"""The ranks' parent process. It imports PyTorch once, forks the ranks, and sees that none outlives the engine.

Forked ranks share the imported code, which saves each of them a slow start and its memory. The front process cannot
do the forking itself: it has threads, and its user's state.

Arguments: the front's process id, the board's file, a socket for each rank of this host, and one for this process.
"""

import ctypes
import gc
import os
import signal
import socket
import sys

import msgspec

from seamline.engine.preparation.cores import Machine
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.channel import Channel, Exited, frame
from seamline.engine.ranks.encryption import CipherState, EncryptedRecords
from seamline.engine.ranks.rank_processes import END_SIGNAL
from seamline.transport.interface import Network
from seamline.transport.status_table import StatusTable

PR_SET_PDEATHSIG, PR_SET_NAME = 1, 15


def main(front: int, status_file: int, *sockets: int) -> None:
    *channels, own = (Channel(socket.socket(fileno=file)) for file in sockets)
    for body in own.frames():  # there is none if the front has died meanwhile
        job, network, sessions = msgspec.msgpack.decode(
            body, type=tuple[RankConfig, Network | None, list[CipherState | None]]
        )
        for channel, session in zip(channels, sessions, strict=True):
            channel.records = EncryptedRecords(session) if session else None
        try:
            ranks = _fork_ranks(job, network, StatusTable(status_file, job.settings.layout.ranks), channels, own)
        except Exception as error:
            return own.fail(error)  # the kernel kills the ranks so far when this process ends
        _watch(front, ranks, own)
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in ranks:
            os.waitpid(pid, 0)
        return


def _fork_ranks(
    job: RankConfig, network: Network | None, status_table: StatusTable, channels: list[Channel], own: Channel
) -> dict[int, int]:
    """Returns the number of the rank in each process."""
    # What an import makes stays for ever. Collecting it would slow the import, and later make each rank write to,
    # and so copy, every page of imported objects.
    gc.disable()
    from seamline.engine.ranks.rank_main import connector, serve

    gc.freeze()
    gc.enable()
    here, each, parent, ranks = ranks_on(job.settings), job.topology.ranks, os.getpid(), {}
    affinities = Machine.detect().affinities(len(here), job.settings.threads)
    connectors = {replica: connector(job, replica, network) for replica in {number // each for number in here}}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the front ignores it, exit statuses would be lost
    for index, (number, channel) in enumerate(zip(here, channels, strict=True)):
        if (pid := os.fork()) == 0:
            try:
                _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                _prctl(PR_SET_NAME, ctypes.c_char_p(f"seamline-r{number}".encode()))
                for other in (*channels[index + 1 :], own):
                    other.socket.close()
                if os.getppid() == parent:
                    serve(
                        job,
                        number,
                        affinities[index],
                        connectors[number // each],
                        status_table.rank_status(number),
                        channel,
                        network,
                    )
            finally:
                os._exit(0)
        ranks[pid] = number
        channel.socket.close()
    return ranks


def _watch(front: int, ranks: dict[int, int], own: Channel) -> None:
    """Sleep until the front asks for the end or dies, or until a rank dies, which the front is then told."""
    alarm, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno())
    signals = {signal.SIGCHLD, END_SIGNAL, signal.SIGUSR1}
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    # This also fires when only the front's thread that started us ends, so it is no more than a cue to look.
    _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGUSR1))
    while os.getppid() == front:
        # The rank stays a zombie for now, so that its id cannot pass to another process before we kill them all.
        if end := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            status = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
            own.send(frame(Exited(ranks[end.si_pid], status)))
            break
        if END_SIGNAL in alarm.recv(64):
            break
    signal.set_wakeup_fd(-1)


def _prctl(option: int, argument: ctypes.c_ulong | ctypes.c_char_p) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, argument, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    os._exit(0)  # there is nothing to flush, and unloading PyTorch would keep the front waiting
