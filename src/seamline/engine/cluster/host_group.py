"""The hosts of an engine, as one of them sees the rest once they have met."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from seamline.engine.cluster.exit_status import Command, current_command, is_exiting
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.ranks.channel import Channel, HostExit, frame
from seamline.transport.interface import Network

HANG_UP_SECONDS = 2.0  # for the other hosts to hear of the end, and to hang up


@dataclass
class HostGroup:
    """It is empty where there is one host."""

    links: list[HostLink] = field(
        default_factory=list
    )  # from host 0 to each other host in order, or from another to it
    ranks: dict[int, Channel] = field(default_factory=dict)  # this host's end of each connection from a rank to host 0
    network: Network | None = None
    store: socket.socket | None = None  # on host 0, for its first rank to serve
    command: Command | None = field(default_factory=current_command.get)  # None in a user's script

    def end(self, fault: BaseException | None) -> None:
        """For host 0, when its engine ends. A clean end is told last, since a command or a script may yet fail."""
        if fault or not self.links:
            self.send_exit(fault)
        elif self.command:
            self.command.on_exit.append(self.send_exit)
        elif is_exiting():
            self._send_exit_if_status_is_0()
        else:
            self.send_exit(None)

    def send_exit(self, fault: BaseException | None) -> None:
        """For host 0: tell the others why the engine ends, and close."""
        ended, deadline = HostExit.by(fault) if fault else HostExit(), time.monotonic() + HANG_UP_SECONDS
        for link in self.links:
            link.channel.send(frame(ended))
        for link in self.links:  # were we to hang up first, a reset could overtake the message
            with suppress(EOFError):
                while link.channel.receive(deadline - time.monotonic()) is not None:
                    pass
        self.close()

    def _send_exit_if_status_is_0(self) -> None:
        """With any other status the links just end, which the other hosts take for a failure."""
        from seamline import _native

        for channel in (link.channel for link in self.links):
            message = bytes(channel.sealed(frame(HostExit())))
            _native.send_at_clean_exit(channel.socket.fileno(), message, HANG_UP_SECONDS)
        self.close()

    def close(self) -> None:
        for channel in (*(link.channel for link in self.links), *self.ranks.values()):
            channel.socket.close()
        if self.store:
            self.store.close()
        self.links, self.ranks = [], {}
