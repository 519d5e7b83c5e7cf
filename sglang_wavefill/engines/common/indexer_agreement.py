"""Lets the ranks agree on the indexer's launch at every batch size.

Each rank scores all keys for itself. If their bits differed, the ranks would choose different keys
for the heads of one layer. So a batch is ours only if it is ours on every rank, and has a tuned
config only if all ranks have the same.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sglang_wavefill.ops.indexer.config import KernelConfig, default_config
from sglang_wavefill.ops.indexer.plan import IndexerPlan
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.race.sparse import MAX_RACED_ROWS

from .peers import agree, announce
from .status import never_fatal

OUTVOTED = Route(False, "another rank keeps the stock indexer")
LARGER = MAX_RACED_ROWS + 1  # This stands for all larger batches, which share one verdict.


@never_fatal()
def announce_indexer(tokens: int) -> None:
    """Ask the other ranks to wait for this one, which may race and compile for minutes."""
    announce(_topic(tokens))


@never_fatal()  # The others would give up on this rank in any case.
def decline_indexer(tokens: int) -> None:
    """Tell the other ranks that this one scores on stock, so that they need not wait for it."""
    agree(_topic(tokens), dict)


class IndexerAgreement:
    """Waits for the ranks' verdict on a scorer's plans, in a server that verifies `tokens`."""

    def __init__(self, scorer: IndexerScorer, tokens: int) -> None:
        self._scorer = scorer
        proposal = dict(self._propose())
        self._verdict: Mapping[str, str] = agree(_topic(tokens), proposal.copy)
        self.is_outvoted = bool(proposal) and not self._verdict
        """Whether another rank has left this one no batch at all."""

    def plan(self, batch: int, spec: IndexerSpec) -> IndexerPlan:
        plan, key = self._scorer.plan(batch, spec), _key(spec, min(batch, LARGER))
        if not plan.route.ours or f"{key} config" in self._verdict:
            return plan
        if key in self._verdict:
            return replace(plan, config=self._default(spec), tuned_table=None)
        return replace(plan, route=OUTVOTED)

    def _propose(self) -> Iterator[tuple[str, str]]:
        scorer = self._scorer
        tuned = sorted(scorer.tuned_tables.by_batch if scorer.tuned_tables else ())
        # Plans are alike between two tuned batches, so the last of each such run speaks for it.
        ends = sorted({*tuned, *(batch - 1 for batch in tuned if batch > 1), LARGER})
        ends.append(ends[-1] + 1)
        for spec in scorer.specs:
            fallback = f"{scorer.gpu.architecture.name}, {self._default(spec)}"
            plans = [scorer.plan(batch, spec) for batch in ends]
            for batch in range(1, LARGER):
                if (plan := plans[bisect_left(ends, batch)]).route.ours:
                    yield _key(spec, batch), fallback
                    yield f"{_key(spec, batch)} config", f"{fallback}, {plan.config}"
            if all(plan.route.ours for plan in plans if plan.batch >= LARGER):
                yield _key(spec, LARGER), fallback

    def _default(self, spec: IndexerSpec) -> KernelConfig:
        return default_config(spec, self._scorer.gpu.architecture, self._scorer.overrides)


def _topic(tokens: int) -> str:
    """Adaptive speculation builds a backend for each number of tokens, with plans of its own."""
    return f"indexer/{tokens}"


def _key(spec: IndexerSpec, batch: int) -> str:
    return f"{batch} x {spec.tokens}"
