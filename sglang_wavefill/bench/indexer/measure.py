"""Measures the indexer: our kernel as planned, the stock ones, and the read floor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from ...decode.indexer.scorer import Scorer
from ...decode.verdict import TOLERANCE
from ...planner.indexer import Indexer, Tiling, candidate_tilings
from ...planner.tables.shelf import Shelf
from ...settings import Settings
from ..contest import Contest
from ..results import OURS
from ..timing import Call
from .results import IndexerRow, TilingTrial
from .rivals import RIVALS, Score
from .workload import Case, Workload


class IndexerBench(Contest):
    """Our kernel runs through the same scorer as in a server, start-up check included."""

    def __init__(self, settings: Settings, rivals: Sequence[str]) -> None:
        super().__init__(settings, rivals)
        self.shelf = Shelf()
        self._scorer = cache(self._build_scorer)

    def measure(self, case: Case, top_k: int, sweep: bool) -> IndexerRow:
        scorer, workload = self._scorer(case.indexer), Workload(case, self.device)
        plan = scorer.plan(case.indexer, case.batch)
        kernels: dict[str, Score] = {}

        def entrant(name: str) -> tuple[Callable[[], float], list[Call]]:
            score = workload.ours(scorer, plan) if name == OURS else RIVALS[name](workload.step)
            kernels[name] = score
            return partial(workload.error_of, score), workload.calls(score)

        timed = self.race(entrant, case.key_bytes, case)
        gaps = {name: workload.top_k_gap(kernels[name], top_k) for name in timed.relative_error}
        trials = self.time_tilings(workload) if sweep else {}
        return IndexerRow(
            layer=case.indexer, batch=case.batch, keys=sum(case.lengths()),
            context=case.contexts.most, longest_context=case.contexts.longest,
            uneven=case.uneven, context_limit=case.context_limit,
            tiling=plan.tiling, ctas=plan.ctas, tuned=plan.table is not None, route=plan.route.name,
            top_k=top_k, top_k_gap={name: round(gap, 6) for name, gap in gaps.items()},
            sweep=[TilingTrial(tiling=tiling, us=us) for tiling, us in trials.items()],
            **dict(timed),
        )  # fmt: skip

    def time_tilings(self, workload: Workload) -> dict[Tiling, float]:
        """One that is wrong or does not compile is skipped, and never tried again."""
        indexer, times = workload.case.indexer, {}
        scorer = self._scorer(indexer)
        plan = scorer.plan(indexer, workload.case.batch)
        for tiling in candidate_tilings(indexer, self.gpu.architecture):
            if str(tiling) in self.skipped:
                continue
            score = workload.ours(scorer, replace(plan, tiling=tiling))
            try:
                times[tiling] = self.time_if_right(workload, score, "our kernel", TOLERANCE)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # Triton's failures share no narrower base.
                self.skip(str(tiling), failure)
        return times

    def _build_scorer(self, indexer: Indexer) -> Scorer:
        return Scorer(self.gpu, self.device, [indexer], self.pins, self.shelf)
