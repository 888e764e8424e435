"""How the hosts meet before any rank starts.

1. Each host calls host 0 and states its version and flags, so that a slip is told before a download.
2. Each connects once more for each of its ranks, whose steps will travel there. Host 0 then closes its port.
3. Each prepares the model by itself, and states what it is, how much cache it affords and which arithmetics it can do.
   All take the least cache, and the fastest arithmetic that they share.

Every connection begins with a proof of the cluster's key from both ends, and is encrypted from then on.
At any point host 0 may answer with `HostExit` instead, and every host then raises the same error.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import TypeVar

import msgspec

from seamline.engine.cluster.consistency import Facts, disagreement, launch_facts, model_facts
from seamline.engine.cluster.handshake import stretch
from seamline.engine.cluster.host_group import HostGroup
from seamline.engine.cluster.host_link import HostLink
from seamline.engine.cluster.listener import Listener, connect, listen
from seamline.engine.cluster.torchrun import TorchrunAgent
from seamline.engine.preparation.arithmetic import shared_arithmetics
from seamline.engine.preparation.deployment import Deployment, prepare
from seamline.engine.preparation.hosts import TORCHRUN, Address, host_of, ranks_on
from seamline.engine.preparation.memory import CacheConfig
from seamline.engine.ranks.channel import HostExit, frame
from seamline.engine.settings import CLUSTER_KEY_VARIABLE, Settings
from seamline.errors import EngineError, InputError
from seamline.transport.interface import Network

logger = logging.getLogger("seamline")

T = TypeVar("T")
Progress = Callable[[int, int], None] | None

ARRIVAL_SECONDS = 60.0  # the least that hosts wait for each other, since people start them by hand
MOST_ARRIVAL_SECONDS = 1e6
MOST_MESSAGE_BYTES = 1 << 24
SECRET_BYTES = 32
LOOK_SECONDS = 0.5  # how often host 0 looks whether a host that came early has left again


class HostHello(msgspec.Struct, tag=True):
    """This and `HostExit` must keep their form, so that any two versions can tell that they differ."""

    host: int
    hosts: int
    facts: Facts


class HostWelcome(msgspec.Struct, tag=True):
    store_port: int
    secret: bytes  # for `Network`


class RankHello(msgspec.Struct, tag=True):
    rank: int


class HostCapacity(msgspec.Struct, tag=True):
    facts: Facts
    sizes: CacheConfig
    arithmetics: list[str]

    @classmethod
    def of(cls, deployment: Deployment) -> "HostCapacity":
        return cls(model_facts(deployment.job), deployment.job.sizes, deployment.arithmetics)


class ClusterConfig(msgspec.Struct, tag=True):
    sizes: CacheConfig
    arithmetic: str


def rendezvous(settings: Settings, cluster_key: str | None, progress: Progress) -> tuple[Deployment, HostGroup]:
    host_group, address = HostGroup(), Address.parse(settings.dist_init_addr)
    if not cluster_key and not address.is_loopback():
        raise InputError(
            f"Other machines can reach {address}, so the hosts need a key. Set {CLUSTER_KEY_VARIABLE} to the same "
            "secret on every host, or give --cluster-key. `openssl rand -hex 32` makes one."
        )
    key = stretch(cluster_key or "")
    patience = min(max(settings.watchdog_timeout, ARRIVAL_SECONDS), MOST_ARRIVAL_SECONDS)
    try:
        (_join if settings.node_rank else _accept_hosts)(host_group, settings, address, key, patience)
        deployment, agreed = (_report_capacity if settings.node_rank else _decide_config)(
            host_group, settings, progress
        )
    except BaseException as error:
        if settings.node_rank:
            host_group.close()
        else:
            host_group.send_exit(error)
        raise
    job = replace(deployment.job, sizes=agreed.sizes, arithmetic=agreed.arithmetic)
    return replace(deployment, job=job), host_group


def _accept_hosts(host_group: HostGroup, settings: Settings, address: Address, key: bytes, patience: float) -> None:
    agent = TorchrunAgent(address, patience) if address.scheme == TORCHRUN else None
    decode: Callable[[bytearray], HostHello | RankHello] = msgspec.msgpack.Decoder(HostHello | RankHello).decode
    with closing(Listener(address.name, 0 if agent else address.port, key, decode)) as listener:
        if agent:
            agent.post(listener.address.port)
        logger.warning("Host 0 of %d waits for the others at %s.", settings.nnodes, listener.address)
        _require_agreement(_await_hosts(host_group, settings, listener, patience))
        own = host_group.links[0].channel.socket.getsockname()[0]
        host_group.store = listen(own, 0)
        welcome = HostWelcome(host_group.store.getsockname()[1], secrets.token_bytes(SECRET_BYTES))
        host_group.network = Network(own, own, welcome.store_port, welcome.secret, host_group.store.fileno())
        for link in host_group.links:
            link.channel.send(frame(welcome))
        _await_ranks(host_group, settings, listener, patience)


def _await_hosts(
    host_group: HostGroup, settings: Settings, listener: Listener[HostHello | RankHello], patience: float
) -> dict[int, Facts]:
    deadline = time.monotonic() + patience
    hellos = {0: HostHello(0, settings.nnodes, launch_facts(settings))}
    # A host that counts fewer hosts may be right, and then the rest would be waited for in vain.
    while len(hellos) < min(hello.hosts for hello in hellos.values()):
        if time.monotonic() > deadline:
            _require_agreement({host: hello.facts for host, hello in hellos.items()})
            absent = " and ".join(f"host {host}" for host in range(settings.nnodes) if host not in hellos)
            refused = f" A process at {listener.refused[0]} came with another cluster key." if listener.refused else ""
            raise EngineError(
                f"Host 0 has waited {patience:g} s at {listener.address} for {absent}. Start the same command there, "
                f"with its own --node-rank. To wait longer, raise --watchdog-timeout above that.{refused}"
            )
        arrival = listener.arrival(LOOK_SECONDS)
        for link in [link for link in host_group.links if _has_left(link)]:  # it may be started again
            host_group.links.remove(link)
            link.channel.socket.close()
            del hellos[link.host]
        match arrival:
            case channel, HostHello(host) as hello:
                host_group.links.append(link := HostLink(host, channel))
                link.guard(settings.watchdog_timeout)
                if host in hellos:
                    places = " and ".join(each.address for each in host_group.links if each.host == host)
                    raise InputError(f"Two hosts have --node-rank {host}: {places}. Give each its own number.")
                hellos[host] = hello
            case channel, _:
                channel.socket.close()
    host_group.links.sort(key=lambda link: link.host)
    return {host: hello.facts for host, hello in hellos.items()}


def _await_ranks(
    host_group: HostGroup, settings: Settings, listener: Listener[HostHello | RankHello], patience: float
) -> None:
    deadline = time.monotonic() + patience
    absent = set(range(ranks_on(settings).stop, settings.layout.ranks))
    while absent:
        match listener.arrival(LOOK_SECONDS):
            case channel, RankHello(rank) if rank in absent:
                host_group.ranks[rank] = channel
                absent.remove(rank)
            case channel, _:
                channel.socket.close()
            case None:
                late = host_group.links[host_of(settings, min(absent)) - 1]
                if _has_left(late):
                    raise EngineError(late.loss())
                if time.monotonic() > deadline:
                    raise EngineError(f"The engine stopped: {late} has not connected its ranks in {patience:g} s.")


def _join(host_group: HostGroup, settings: Settings, address: Address, key: bytes, patience: float) -> None:
    port = TorchrunAgent(address, patience).port if address.scheme == TORCHRUN else lambda: address.port
    logger.warning("Host %d of %d looks for host 0 at %s.", settings.node_rank, settings.nnodes, address)
    hello = HostHello(settings.node_rank, settings.nnodes, launch_facts(settings))
    host_group.links.append(link := HostLink(0, connect(address.name, port, key, hello, patience)))
    link.guard(settings.watchdog_timeout)
    own, listener = link.channel.socket.getsockname()[0], port()
    welcome = _receive(link, HostWelcome, 2 * patience)
    host_group.network = Network(own, link.address, welcome.store_port, welcome.secret)
    for rank in ranks_on(settings):
        host_group.ranks[rank] = connect(link.address, lambda: listener, key, RankHello(rank), patience)


def _decide_config(host_group: HostGroup, settings: Settings, progress: Progress) -> tuple[Deployment, ClusterConfig]:
    deployment = prepare(settings, progress)
    offers = {0: HostCapacity.of(deployment)}
    offers |= {link.host: _receive(link, HostCapacity) for link in host_group.links}
    _require_agreement({host: offer.facts for host, offer in offers.items()})
    afforded = [asdict(offer.sizes) for offer in offers.values()]
    sizes = CacheConfig(**{name: min(each[name] for each in afforded) for name in afforded[0]})
    arithmetics = shared_arithmetics({f"host {host}": offer.arithmetics for host, offer in offers.items()})
    agreed = ClusterConfig(sizes, arithmetics[0])
    for link in host_group.links:
        link.channel.send(frame(agreed))
    return deployment, agreed


def _report_capacity(host_group: HostGroup, settings: Settings, progress: Progress) -> tuple[Deployment, ClusterConfig]:
    (link,) = host_group.links
    try:
        deployment = prepare(settings, progress)
        link.channel.send(frame(HostCapacity.of(deployment)))
    except Exception as error:
        link.channel.send(frame(HostExit.by(error)))
        raise
    return deployment, _receive(link, ClusterConfig)


def _require_agreement(hosts: dict[int, Facts]) -> None:
    if complaint := disagreement(hosts):
        raise InputError(complaint)


def _receive(link: HostLink, kind: type[T], patience: float = math.inf) -> T:
    """The next message, which is a `kind` unless that host has failed."""
    try:
        body = link.channel.receive(patience, MOST_MESSAGE_BYTES)
        message: T | HostExit = msgspec.msgpack.decode(body or b"", type=kind | HostExit)
    except EOFError:
        raise EngineError(link.loss()) from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise EngineError(f"What listens as {link} does not answer as Seamline does. Check --dist-init-addr.") from None
    if isinstance(message, HostExit):
        raise message.error(link)
    return message


def _has_left(link: HostLink) -> bool:
    """For a link on which nothing is due."""
    with suppress(EOFError, ValueError):
        return link.channel.receive(0, 0) is not None
    return True
