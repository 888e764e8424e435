"""Holds the bytes that the cost model predicts against those that the audit counts."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from seamline.advice import plan_cost
from seamline.blocks.moe import COMBINE, DISPATCH
from seamline.executor.audit import Audit


@contextmanager
def ledger(routed=False):
    """Yields `both(engine)`: the predicted and the audited bytes so far, by collective, of an engine made within.

    Routing decides the size of a dispatch and its combine, so they are left out of both unless `routed` is set.
    """
    audits, make, chance = [], Audit.__init__, plan_cost._chance_of_any

    def keep(audit, *arguments):
        make(audit, *arguments)
        audits.append(audit)

    def both(engine):
        predicted, audited = +Counter(engine.stats().collective_bytes), Counter()
        for (collective, label), size in sum((audit.sent for audit in audits), Counter()).items():
            audited[collective.value] += size * (routed or not label.endswith((DISPATCH, COMBINE)))
        return predicted, +audited

    with (
        patch.object(Audit, "__init__", keep),
        patch.object(plan_cost, "_chance_of_any", chance if routed else lambda _: 0),
    ):
        yield both
