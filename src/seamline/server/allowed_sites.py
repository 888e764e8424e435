"""Which web pages may use the server, and under which names.

A browser lets any page send requests to 127.0.0.1, and names that page in `Origin`. A page can also point its own
domain at 127.0.0.1. Its origin is then the server's, and only `Host` gives it away.
"""

import ipaddress
import re
from collections.abc import Sequence

from seamline.errors import InputError

ANY = "*"

_HOST = r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::(?P<port>[0-9]{1,5}))?"
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>{_HOST})/?")
_UNSPECIFIED = ("0.0.0.0", "::")  # a client reaches its own machine by these too
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class AllowedSites:
    def __init__(self, origins: Sequence[str], hosts: Sequence[str]) -> None:
        """From --allowed-origins and --allowed-hosts."""
        self.origins = [_checked_origin(origin) for origin in origins]
        self._hosts = [_checked_host(host) for host in hosts]

    def allows_origin(self, origin: str, host: str) -> bool:
        """A page that came from this server is not foreign."""
        is_own = origin.partition("://")[2] == host.lower()
        return is_own or origin in self.origins or ANY in self.origins

    def allows_host(self, host: str, *own_names: str) -> bool:
        """The port does not count, since a tunnel or a container may map it."""
        if ANY in self._hosts:
            return True
        name = _name_in(host)
        if name is None:
            return False
        known = (*self._hosts, *_UNSPECIFIED, *map(str.lower, own_names))
        return name in known or is_loopback(name)


def is_loopback(name: str) -> bool:
    """Without asking DNS, which a page's owner controls."""
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return f".{name}".endswith(".localhost")


def _name_in(host: str) -> str | None:
    """Without its port, its brackets or a last dot."""
    found = re.fullmatch(_HOST, host.lower())
    if not found:
        return None
    return found["ipv6"] or found["name"].removesuffix(".")


def _checked_host(host: str) -> str:
    if host == ANY:
        return host
    name = _name_in(host) or _name_in(f"[{host}]")  # an IPv6 address may come without its brackets
    if name:
        return name
    raise InputError(f"--allowed-hosts cannot be {host!r}. Use a name such as llm.example.com, or '*' for any.")


def _checked_origin(origin: str) -> str:
    """As a browser spells it. A page from a file has the origin `null`."""
    if origin in (ANY, "null"):
        return origin
    found = _ORIGIN.fullmatch(origin.lower())
    if found:
        scheme = found["scheme"]
        host = found["host"].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
        return f"{scheme}://{host}"
    raise InputError(
        f"--allowed-origins cannot be {origin!r}. Use a scheme and a host, as in http://localhost:3000, or '*' for any."
    )
