"""Proves a plan by simulating all its ranks. It knows what each step does, and nothing of how steps are chosen.

Rows and addends. `holdings` gives each rank ordered rows with their addends, and `cohort` runs the steps on them.
The proof holds for any number of rows at each home, zero included.

No rank waits for ever. Ranks that hold one kind of batch start one list of exchanges. Where kinds differ, the lists
must agree on every exchange that reaches beyond a DP group, stage by stage. So all exchanges fall in one global
order, and the first that is unfinished can always finish. Two-batch overlap runs two lanes of one list and switches
lane after each start, which turns the order `a b` into `a a' b b'` on every rank alike.

Every mix of kinds. Ranks learn of other DP groups only through those exchanges. If each rank sends the same rows and
addends into each of them whichever kind it holds, then by induction it receives in any mix what it receives when
all groups hold its own kind. So one simulation of each kind, compared at those exchanges, proves every mix.
"""

from collections.abc import Generator, Sequence
from functools import lru_cache

from seamline.errors import ProofError
from seamline.planning.checker.cohort import Cohort, SharedExchange, Value, worded
from seamline.planning.checker.holdings import Flaw, Ranks
from seamline.planning.layout import Batch
from seamline.planning.plan import Communicate, Handover, Plan

Kind = Batch | None
IDLE = None  # a DP group with no rows, which runs the steps of a whole batch


def check(plan: Plan, kinds: Sequence[Kind] | None = None) -> None:
    """Raise a ProofError that names the stage, the rank and the flaw, unless the plan is right.

    `kinds` gives each DP group's kind of batch, and that one mix is simulated. Without it, every mix of the layout's
    kinds and idle groups is proved at once, for the price of one simulation for each kind.
    """
    layout = plan.layout
    if kinds is not None and (len(kinds) != layout.attn_dp_size or not set(kinds) <= {IDLE, *layout.batches}):
        raise ValueError(f"{kinds} is not a mix of batches that {layout.attn_dp_size} DP groups can hold here.")
    cohorts = []
    for batch in layout.batches:
        mix = (batch,) * layout.attn_dp_size if kinds is None else tuple(kinds)
        ranks = _ranks(mix, batch, layout.dp_group_ranks)
        if ranks.members:
            cohorts.append(Cohort(layout, batch, plan.stages[batch], ranks))

    runs = [cohort.run() for cohort in cohorts]
    offers = [_resume(cohort, run, None) for cohort, run in zip(cohorts, runs, strict=True)]
    while any(offers):
        for other, offer in zip(cohorts[1:], offers[1:], strict=True):
            _expect_agreement(cohorts[0], offers[0], other, offer, apart=kinds is None)
        # Run apart, the cohorts have just been shown to send the same, so either answers for both.
        sent = [offer.value for offer in offers[: 1 if kinds is None else None] if offer and offer.value]
        offers = [_resume(cohort, run, sent) for cohort, run in zip(cohorts, runs, strict=True)]
    for other in cohorts[1:]:
        _expect_same_cuts(cohorts[0], other)


@lru_cache(maxsize=256)
def _ranks(mix: tuple[Kind, ...], batch: Batch, group_ranks: int) -> Ranks:
    of_rank = [kind for kind in mix for _ in range(group_ranks)]
    members = tuple(rank for rank, kind in enumerate(of_rank) if (kind or Batch.WHOLE) is batch)
    return Ranks(members, len(of_rank), frozenset(rank for rank, kind in enumerate(of_rank) if kind is IDLE))


def _resume(
    cohort: Cohort, run: Generator[SharedExchange | None, Sequence[Value], None], sent: Sequence[Value] | None
) -> SharedExchange | None:
    try:
        return next(run) if sent is None else run.send(sent)
    except Flaw as flaw:
        step = cohort.step
        where = step.collective.value if isinstance(step, Communicate) else type(step).__name__ if step else "the end"
        rank = cohort.ranks.members[0] if flaw.rank is None else flaw.rank
        raise ProofError(f"{cohort.stage.name}, {_who(cohort, rank)}, at {where}: {flaw}.") from None


def _expect_agreement(
    one: Cohort, ours: SharedExchange | None, other: Cohort, theirs: SharedExchange | None, apart: bool
) -> None:
    if ours is None or (theirs and theirs.stage < ours.stage):
        one, ours, other, theirs = other, theirs, one, ours
    assert ours
    if theirs is None or theirs.stage > ours.stage:
        trouble = "never starts it"
    elif theirs.exchange != ours.exchange:
        trouble = f"starts {_described(theirs)} instead"
    elif _content(theirs.value, apart) != _content(ours.value, apart):
        trouble = "sends other rows or addends into it"
    else:
        return
    group, size = ours.exchange.group, one.layout.dp_group_ranks
    pairs = ((a, b) for a in one.ranks.members for b in group.of(a) if a // size != b // size)
    rank, partner = next(
        (pair for pair in pairs if pair[1] in other.ranks.members), (one.ranks.members[0], other.ranks.members[0])
    )
    raise ProofError(
        f"{one.stage.name}, {_who(one, rank)}: it starts {_described(ours)}, "
        f"but {_who(other, partner, one.part)} {trouble}."
    )


def _content(value: Value | None, apart: bool) -> object:
    """In one mix the cohorts hold different ranks, and only the names of their terms can be compared."""
    return value and ({term: held.of for term, held in value.terms.items()} if apart else value.terms.keys())


def _expect_same_cuts(one: Cohort, other: Cohort) -> None:
    """A stage's weights lie on one pipeline part, whatever the batch."""
    for ours, theirs in zip(one.stages, other.stages, strict=True):
        if len({sum(isinstance(step, Handover) for step in stage.steps) for stage in (ours, theirs)}) > 1:
            first, second = (_who(cohort, cohort.ranks.members[0], 0) for cohort in (one, other))
            raise ProofError(f"{ours.declaration.name}, {first}: it is cut from the pipeline elsewhere than {second}.")


def _described(offer: SharedExchange) -> str:
    exchange, group = offer.exchange, offer.exchange.group
    ranks = f"{group.size} ranks" + (f", {group.stride} apart" if group.stride > 1 else "")
    return f"the {exchange.collective.value} of {exchange.name} ({worded(exchange.wire)}) over {ranks}"


def _who(cohort: Cohort, rank: int, part: int | None = None) -> str:
    kind = "idle" if rank in cohort.ranks.idle else cohort.batch.value
    return f"rank {(cohort.part if part is None else part) * cohort.ranks.width + rank} ({kind})"
