"""One host's connections to the engine's other hosts, and how host 0 tells them that the engine has ended."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from seamline.engine.cluster.exit_status import Command, current_command, is_exiting
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.ranks.channel import Channel, frame
from seamline.engine.ranks.messages import HostExit
from seamline.transport.interface import Network

HANG_UP_SECONDS = 2.0  # for the other hosts to receive `HostExit`, and to hang up


@dataclass
class HostGroup:
    """The rendezvous fills it in. It stays empty if there is only one host."""

    # Host 0 has a link to each other host, in order. Any other host has one, to host 0.
    links: list[HostLink] = field(default_factory=list)
    # By rank: this host's end of each connection between host 0 and a rank on another host.
    rank_channels: dict[int, Channel] = field(default_factory=dict)
    network: Network | None = None
    store_socket: socket.socket | None = None  # on host 0, where rank 0 will serve the ranks' store on it
    command: Command | None = field(default_factory=current_command.get)  # None in a user's script

    def end(self, error: BaseException | None) -> None:
        """For host 0, when its engine ends. A clean end is sent as late as can be, since the program may yet fail."""
        if error or not self.links:
            self.send_exit(error)
        elif self.command:
            self.command.on_exit.append(self.send_exit)
        elif is_exiting():
            self._send_exit_if_status_is_0()
        else:
            self.send_exit(None)

    def send_exit(self, error: BaseException | None) -> None:
        """For host 0: tell the others why the engine ends, and close."""
        message = HostExit.from_error(error) if error else HostExit()
        deadline = time.monotonic() + HANG_UP_SECONDS
        for link in self.links:
            link.channel.send(frame(message))
        for link in self.links:  # if we hung up first, a TCP reset could overtake the message
            with suppress(EOFError):
                while link.channel.receive(deadline - time.monotonic()) is not None:
                    pass
        self.close()

    def close(self) -> None:
        for link in self.links:
            link.channel.socket.close()
        for channel in self.rank_channels.values():
            channel.socket.close()
        if self.store_socket:
            self.store_socket.close()
        self.links = []
        self.rank_channels = {}

    def _send_exit_if_status_is_0(self) -> None:
        """Leave the message to a C exit handler, since Python cannot see the process's exit status.

        With any other status the links just end, which the other hosts take for a failure.
        """
        from seamline import _native

        for link in self.links:
            message = bytes(link.channel.wire_bytes(frame(HostExit())))
            _native.send_at_clean_exit(link.channel.socket.fileno(), message, HANG_UP_SECONDS)
        self.close()
