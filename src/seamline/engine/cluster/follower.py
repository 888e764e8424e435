"""The front process of a host other than 0. Its ranks speak with host 0 themselves, so it only stands guard."""

import logging
import select
from contextlib import closing
from typing import NoReturn

import msgspec

from seamline.engine.cluster.links import Link
from seamline.engine.cluster.party import Party
from seamline.engine.preparation.deployment import Job
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.ranks.brood import Brood
from seamline.engine.ranks.channel import Ended, Exited, RollCall, Stands, frame
from seamline.errors import EngineError

logger = logging.getLogger("seamline")

_decode = msgspec.msgpack.Decoder(RollCall | Ended).decode


def follow(job: Job, party: Party) -> NoReturn:
    """Run this host's ranks until host 0 ends. Then raise its error, or end this process if it had none."""
    (link,), here = party.links, ranks_on(job.settings)
    with closing(party):
        brood = Brood(job, [party.ranks[rank].socket for rank in here], party.network)
        try:
            ranks = f"ranks {here[0]} to {here[-1]}" if len(here) > 1 else f"rank {here[0]}"
            logger.warning("Host %d runs %s until %s ends.", job.settings.node_rank, ranks, link)
            ended = _guard(brood, link, here)
        finally:
            brood.stop()
            brood.parent.socket.close()
    if ended.failure:
        raise ended.error(link)
    raise SystemExit(0)


def _guard(brood: Brood, link: Link, here: range) -> Ended:
    """A death goes to host 0, which hears of all hosts, and so can tell the cause from its echoes."""
    poll = select.poll()
    for channel in (brood.parent, link.channel):
        poll.register(channel.socket, select.POLLIN)
    while True:
        for file, _ in poll.poll():
            if file == brood.parent.socket.fileno():
                if (reports := brood.parent.read()) is None:
                    poll.unregister(file)
                    link.channel.send(frame(Exited(None, brood.status())))
                for body in reports or ():
                    link.channel.send(frame(msgspec.Raw(body)))
                continue
            if (orders := link.channel.read()) is None:
                raise EngineError(link.loss())
            for order in map(_decode, orders):
                if isinstance(order, Ended):
                    return order
                link.channel.send(frame(Stands(bytes(brood.board.part(here)))))
