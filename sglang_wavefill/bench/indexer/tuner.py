"""Finds the indexer's fastest tiling for a batch on the card at hand, stock included.

There are few, so each is timed on every context of the planner's mix.
"""

from ...errors import Unsupported
from ...planner.indexer import Indexer
from ...planner.layers import CONTEXT_MIX, Contexts
from ...planner.tables.entries import IndexerEntry, IndexerTrial
from ..tuner import mean_us, time_stock
from .measure import IndexerBench
from .rivals import RIVALS
from .workload import Case, Workload


def tune_indexer(
    bench: IndexerBench, indexer: Indexer, batch: int, stock: str, context_limit: int
) -> IndexerEntry:
    workloads = {}
    for most, longest, name in CONTEXT_MIX:
        contexts = Contexts(min(most, context_limit), min(longest, context_limit))
        workloads[name] = Workload(Case(indexer, batch, contexts, context_limit), bench.device)
    times = {name: bench.time_tilings(workload) for name, workload in workloads.items()}
    *_, never_failed = times.values()
    trials = [
        IndexerTrial(tiling=tiling, us={name: us[tiling] for name, us in times.items()})
        for tiling in never_failed
    ]
    if not trials:
        raise Unsupported(f"no tiling of the {indexer} works: {'; '.join(bench.skipped.values())}")
    winner = min(trials, key=lambda trial: mean_us(CONTEXT_MIX, trial.us))

    stock_us = time_stock(bench, stock, workloads, lambda each: RIVALS[stock](each.step))
    loses = bool(stock_us) and mean_us(CONTEXT_MIX, stock_us) < mean_us(CONTEXT_MIX, winner.us)
    return IndexerEntry(
        layer=indexer, batch=batch, tiling=winner.tiling, us=winner.us, trials=trials,
        use_stock=loses, stock=stock if stock_us else None, stock_us=stock_us,
        context_limit=context_limit,
    )  # fmt: skip
