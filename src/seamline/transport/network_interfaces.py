"""Keeps the backends that choose their own sockets to the network interface on which the hosts have met."""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SIOCGIFADDR = 0x8915
_IFREQ_BYTES = 40
_IFREQ_IPV4 = slice(20, 24)  # a struct ifreq has a name of 16 bytes, and then a sockaddr_in


def bind_backends_to(address: str) -> None:
    """For this process. The user's own choice comes first. If no interface has the address, the backend chooses."""
    wanted = ipaddress.ip_address(address).packed
    for name, packed_address in _interface_addresses():
        if packed_address == wanted:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix
            return


def _interface_addresses() -> Iterator[tuple[str, bytes]]:
    """Each interface's name with its first IPv4 address, and with each of its IPv6 addresses."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has none
                answer = fcntl.ioctl(probe, SIOCGIFADDR, os.fsencode(name).ljust(_IFREQ_BYTES, b"\0"))
                yield name, answer[_IFREQ_IPV4]
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            hex_address, *_, name = line.split()
            yield name, bytes.fromhex(hex_address)
