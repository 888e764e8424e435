"""How the hosts meet before any rank starts.

1. Each host calls host 0 and states its version and flags, so that a slip is told before a download.
2. Each connects once more for each of its ranks, whose steps will travel there. Host 0 then closes its port.
3. Each prepares the model by itself, and states what it is, how much cache it affords and which arithmetics it can do.
   All take the least cache, and the fastest arithmetic that they share.

Every connection begins with a proof of the cluster's key from both ends, and is encrypted from then on.
At any point host 0 may answer with `Ended` instead, and every host then raises the same error.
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

from seamline.engine.cluster.agreement import Facts, disagreement, launch_facts, model_facts
from seamline.engine.cluster.door import Door, call, listen
from seamline.engine.cluster.handshake import stretch
from seamline.engine.cluster.links import Link
from seamline.engine.cluster.party import Party
from seamline.engine.cluster.torchrun import Agent
from seamline.engine.preparation.arithmetic import shared_arithmetics
from seamline.engine.preparation.deployment import Deployment, prepare
from seamline.engine.preparation.hosts import TORCHRUN, Address, host_of, ranks_on
from seamline.engine.preparation.memory import Sizes
from seamline.engine.ranks.channel import Ended, frame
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


class Hello(msgspec.Struct, tag=True):
    """This and `Ended` must keep their form, so that any two versions can tell that they differ."""

    host: int
    hosts: int
    facts: Facts


class Welcome(msgspec.Struct, tag=True):
    store_port: int
    secret: bytes  # for `Network`


class Knock(msgspec.Struct, tag=True):
    rank: int


class Offer(msgspec.Struct, tag=True):
    facts: Facts
    sizes: Sizes
    arithmetics: list[str]

    @classmethod
    def of(cls, deployment: Deployment) -> "Offer":
        return cls(model_facts(deployment.job), deployment.job.sizes, deployment.arithmetics)


class Agreed(msgspec.Struct, tag=True):
    sizes: Sizes
    arithmetic: str


def convene(settings: Settings, cluster_key: str | None, progress: Progress) -> tuple[Deployment, Party]:
    party, address = Party(), Address.parse(settings.dist_init_addr)
    if not cluster_key and not address.is_loopback():
        raise InputError(
            f"Other machines can reach {address}, so the hosts need a key. Set {CLUSTER_KEY_VARIABLE} to the same "
            "secret on every host, or give --cluster-key. `openssl rand -hex 32` makes one."
        )
    key = stretch(cluster_key or "")
    patience = min(max(settings.watchdog_timeout, ARRIVAL_SECONDS), MOST_ARRIVAL_SECONDS)
    try:
        (_join if settings.node_rank else _gather)(party, settings, address, key, patience)
        deployment, agreed = (_offer if settings.node_rank else _decide)(party, settings, progress)
    except BaseException as error:
        if settings.node_rank:
            party.close()
        else:
            party.dismiss(error)
        raise
    job = replace(deployment.job, sizes=agreed.sizes, arithmetic=agreed.arithmetic)
    return replace(deployment, job=job), party


def _gather(party: Party, settings: Settings, address: Address, key: bytes, patience: float) -> None:
    agent = Agent(address, patience) if address.scheme == TORCHRUN else None
    decode: Callable[[bytearray], Hello | Knock] = msgspec.msgpack.Decoder(Hello | Knock).decode
    with closing(Door(address.name, 0 if agent else address.port, key, decode)) as door:
        if agent:
            agent.post(door.address.port)
        logger.warning("Host 0 of %d waits for the others at %s.", settings.nnodes, door.address)
        _require_agreement(_await_hosts(party, settings, door, patience))
        own = party.links[0].channel.socket.getsockname()[0]
        party.store = listen(own, 0)
        welcome = Welcome(party.store.getsockname()[1], secrets.token_bytes(SECRET_BYTES))
        party.network = Network(own, own, welcome.store_port, welcome.secret, party.store.fileno())
        for link in party.links:
            link.channel.send(frame(welcome))
        _await_ranks(party, settings, door, patience)


def _await_hosts(party: Party, settings: Settings, door: Door[Hello | Knock], patience: float) -> dict[int, Facts]:
    deadline = time.monotonic() + patience
    hellos = {0: Hello(0, settings.nnodes, launch_facts(settings))}
    # A host that counts fewer hosts may be right, and then the rest would be waited for in vain.
    while len(hellos) < min(hello.hosts for hello in hellos.values()):
        if time.monotonic() > deadline:
            _require_agreement({host: hello.facts for host, hello in hellos.items()})
            absent = " and ".join(f"host {host}" for host in range(settings.nnodes) if host not in hellos)
            refused = f" A process at {door.refused[0]} came with another cluster key." if door.refused else ""
            raise EngineError(
                f"Host 0 has waited {patience:g} s at {door.address} for {absent}. Start the same command there, "
                f"with its own --node-rank. To wait longer, raise --watchdog-timeout above that.{refused}"
            )
        arrival = door.arrival(LOOK_SECONDS)
        for link in [link for link in party.links if _has_left(link)]:  # it may be started again
            party.links.remove(link)
            link.channel.socket.close()
            del hellos[link.host]
        match arrival:
            case channel, Hello(host) as hello:
                party.links.append(link := Link(host, channel))
                link.guard(settings.watchdog_timeout)
                if host in hellos:
                    places = " and ".join(each.address for each in party.links if each.host == host)
                    raise InputError(f"Two hosts have --node-rank {host}: {places}. Give each its own number.")
                hellos[host] = hello
            case channel, _:
                channel.socket.close()
    party.links.sort(key=lambda link: link.host)
    return {host: hello.facts for host, hello in hellos.items()}


def _await_ranks(party: Party, settings: Settings, door: Door[Hello | Knock], patience: float) -> None:
    deadline = time.monotonic() + patience
    absent = set(range(ranks_on(settings).stop, settings.layout.ranks))
    while absent:
        match door.arrival(LOOK_SECONDS):
            case channel, Knock(rank) if rank in absent:
                party.ranks[rank] = channel
                absent.remove(rank)
            case channel, _:
                channel.socket.close()
            case None:
                late = party.links[host_of(settings, min(absent)) - 1]
                if _has_left(late):
                    raise EngineError(late.loss())
                if time.monotonic() > deadline:
                    raise EngineError(f"The engine stopped: {late} has not connected its ranks in {patience:g} s.")


def _join(party: Party, settings: Settings, address: Address, key: bytes, patience: float) -> None:
    port = Agent(address, patience).port if address.scheme == TORCHRUN else lambda: address.port
    logger.warning("Host %d of %d looks for host 0 at %s.", settings.node_rank, settings.nnodes, address)
    hello = Hello(settings.node_rank, settings.nnodes, launch_facts(settings))
    party.links.append(link := Link(0, call(address.name, port, key, hello, patience)))
    link.guard(settings.watchdog_timeout)
    own, door = link.channel.socket.getsockname()[0], port()
    welcome = _hear(link, Welcome, 2 * patience)
    party.network = Network(own, link.address, welcome.store_port, welcome.secret)
    for rank in ranks_on(settings):
        party.ranks[rank] = call(link.address, lambda: door, key, Knock(rank), patience)


def _decide(party: Party, settings: Settings, progress: Progress) -> tuple[Deployment, Agreed]:
    deployment = prepare(settings, progress)
    offers = {0: Offer.of(deployment)}
    offers |= {link.host: _hear(link, Offer) for link in party.links}
    _require_agreement({host: offer.facts for host, offer in offers.items()})
    afforded = [asdict(offer.sizes) for offer in offers.values()]
    sizes = Sizes(**{name: min(each[name] for each in afforded) for name in afforded[0]})
    arithmetics = shared_arithmetics({f"host {host}": offer.arithmetics for host, offer in offers.items()})
    agreed = Agreed(sizes, arithmetics[0])
    for link in party.links:
        link.channel.send(frame(agreed))
    return deployment, agreed


def _offer(party: Party, settings: Settings, progress: Progress) -> tuple[Deployment, Agreed]:
    (link,) = party.links
    try:
        deployment = prepare(settings, progress)
        link.channel.send(frame(Offer.of(deployment)))
    except Exception as error:
        link.channel.send(frame(Ended.by(error)))
        raise
    return deployment, _hear(link, Agreed)


def _require_agreement(hosts: dict[int, Facts]) -> None:
    if complaint := disagreement(hosts):
        raise InputError(complaint)


def _hear(link: Link, kind: type[T], patience: float = math.inf) -> T:
    """The next message, which is a `kind` unless that host has failed."""
    try:
        body = link.channel.receive(patience, MOST_MESSAGE_BYTES)
        message: T | Ended = msgspec.msgpack.decode(body or b"", type=kind | Ended)
    except EOFError:
        raise EngineError(link.loss()) from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise EngineError(f"What listens as {link} does not answer as Seamline does. Check --dist-init-addr.") from None
    if isinstance(message, Ended):
        raise message.error(link)
    return message


def _has_left(link: Link) -> bool:
    """For a link on which nothing is due."""
    with suppress(EOFError, ValueError):
        return link.channel.receive(0, 0) is not None
    return True
