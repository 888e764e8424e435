"""Keeps the backends that choose their own sockets to the network card on which the hosts have met."""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SIOCGIFADDR = 0x8915
_NAME_BYTES, _REQUEST_BYTES = 16, 40  # of a struct ifreq, in which a sockaddr_in follows the name


def keep_to(address: str) -> None:
    """For this process. The user's own choice comes first, and an address that no card has leaves it to the backend."""
    wanted = ipaddress.ip_address(address).packed
    if name := next((name for name, held in _cards() if held == wanted), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix


def _cards() -> Iterator[tuple[str, bytes]]:
    """Each card's name with its first IPv4 address, and with each of its IPv6 addresses."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has none
                answer = fcntl.ioctl(probe, SIOCGIFADDR, os.fsencode(name).ljust(_REQUEST_BYTES, b"\0"))
                yield name, answer[_NAME_BYTES + 4 : _NAME_BYTES + 8]
    with suppress(OSError):
        for held, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            yield name, bytes.fromhex(held)
