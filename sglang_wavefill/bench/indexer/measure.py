"""Measures the indexer: our kernel, the stock ones, and the read floor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import BenchmarkRunner
from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.indexer.arguments import allocate_padded_logits
from sglang_wavefill.ops.indexer.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.indexer.params import PAGE_KEYS
from sglang_wavefill.ops.indexer.plan import IndexerPlan
from sglang_wavefill.ops.indexer.reference import indexer_reference, random_params
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.selftest import comparable
from sglang_wavefill.ops.indexer.spec import KEY_BYTES, IndexerSpec
from sglang_wavefill.ops.sparse.spec import Contexts
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

from .baselines import BASELINES, Score
from .results import ConfigTrial, IndexerRow

SPREAD = 64
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Case:
    """One indexer, batch size and set of context lengths to time."""

    spec: IndexerSpec
    batch: int
    contexts: Contexts
    """The first request has the longest context, and the others the usual one."""
    context_limit: int
    uneven: bool = False
    """Whether the others' contexts are spread on a log scale, down to 1 / SPREAD of the usual."""

    def lengths(self) -> list[int]:
        shrink = (SPREAD ** (i * GOLDEN_RATIO % 1 * self.uneven) for i in range(1, self.batch))
        contexts = [self.contexts.longest, *(int(self.contexts.usual / each) for each in shrink)]
        return [max(context // self.spec.ratio, self.spec.tokens) for context in contexts]

    @property
    def key_bytes(self) -> int:
        return sum(self.lengths()) * KEY_BYTES

    def __str__(self) -> str:
        return f"the {self.spec} at batch {self.batch}, up to {self.contexts.longest} tokens"


class Workload:
    """One step's inputs, with a copy of the pages for each layer that is timed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        width = ceil_div(case.context_limit, case.spec.ratio * PAGE_KEYS.value)
        self.case = case
        # No NaN in unused slots: a stock kernel that reads whole pages may not expect any.
        self.step = random_params(case.spec, case.lengths(), device, width, unused=0)
        pages = self.step.pages
        self._pages = [pages, *(pages.clone() for _ in range(copies_for(case.key_bytes) - 1))]
        checked = {0, case.batch // 2, case.batch - 1}
        self._references = {r: indexer_reference(self.step.requests(r, r + 1)) for r in checked}

    def ours(self, scorer: IndexerScorer, plan: IndexerPlan) -> Score:
        step = self.step
        meta = scorer.prepare(plan, step.lengths, step.page_table)
        new_out = partial(allocate_padded_logits, step.q, step.max_keys)
        return lambda pages: scorer.run(meta, step.q, pages, step.weights, out=new_out())

    def error_of(self, score: Score) -> float:
        return max(relative_error(*comparable(*pair)) for pair in self._beside_references(score))

    def top_k_gap(self, score: Score, top_k: int) -> float:
        pairs = self._beside_references(score)
        return max(top_k_gap(*row, top_k) for pair in pairs for row in zip(*pair, strict=True))

    def calls(self, score: Score) -> list[Call]:
        return [partial(score, self._pages[i % len(self._pages)]) for i in range(LAYERS)]

    def _beside_references(self, score: Score) -> list[tuple[Tensor, Tensor]]:
        result = score(self.step.pages).unflatten(0, (self.case.batch, -1))
        return [(result[request], each) for request, each in self._references.items()]


def top_k_gap(logits: Tensor, reference: Tensor, top_k: int) -> float:
    """Return how far the best key left out of a row's top-k scores above the worst one kept.

    Scores are the reference's, in units of the row's RMS. It is 0 if the reference chooses alike.

    >>> reference = torch.tensor([1.0, -1.0, 1.0, torch.nan])
    >>> [top_k_gap(torch.tensor(logits), reference, 1) for logits in ([0, 0, 5, 9], [0, 5, 0, 9])]
    [0.0, 2.0]
    """
    if (length := int((~reference.isnan()).sum())) <= top_k:
        return 0.0
    ranked = reference[logits[:length].argsort(descending=True)]
    gap = ranked[top_k:].max() - ranked[:top_k].min()
    return max(float(gap / ranked.square().mean().sqrt()), 0.0)


class IndexerBench(BenchmarkRunner):
    """Times the indexer through the same scorer as a server's, start-up check included."""

    def __init__(self, settings: Settings, baselines: Sequence[str]) -> None:
        super().__init__(settings, baselines)
        self.tuned_tables = TunedTables()
        self._scorer = cache(self._build_scorer)

    def measure(self, case: Case, top_k: int, sweep: bool) -> IndexerRow:
        scorer, workload = self._scorer(case.spec), Workload(case, self.device)
        plan = scorer.plan(case.batch)
        kernels: dict[str, Score] = {}

        def provider(name: str) -> tuple[Callable[[], float], list[Call]]:
            stock = BASELINES["sglang"].get(name)
            kernels[name] = score = stock(workload.step) if stock else workload.ours(scorer, plan)
            return partial(workload.error_of, score), workload.calls(score)

        timed = self.run_case(provider, case.key_bytes, case)
        gaps = {name: workload.top_k_gap(kernels[name], top_k) for name in timed.relative_error}
        trials = self.time_configs(workload) if sweep else {}
        return IndexerRow(
            layer=case.spec, batch=case.batch, keys=sum(case.lengths()),
            context=case.contexts.usual, longest_context=case.contexts.longest,
            uneven=case.uneven, context_limit=case.context_limit,
            tiling=plan.config, ctas=plan.ctas, tuned=plan.tuned_table is not None,
            route=plan.route.name,
            top_k=top_k, top_k_gap={name: round(gap, 6) for name, gap in gaps.items()},
            sweep=[ConfigTrial(tiling=config, us=us) for config, us in trials.items()],
            **dict(timed),
        )  # fmt: skip

    def time_configs(self, workload: Workload) -> dict[KernelConfig, float]:
        """Time each config. One that is wrong or does not compile is skipped from then on."""
        spec, times = workload.case.spec, {}
        scorer = self._scorer(spec)
        plan = scorer.plan(workload.case.batch)
        for config in candidate_configs(spec, self.gpu.architecture):
            score = workload.ours(scorer, replace(plan, config=config))
            if us := self.time_or_skip(workload, score, str(config)):
                times[config] = us
        return times

    def _build_scorer(self, spec: IndexerSpec) -> IndexerScorer:
        scorer = IndexerScorer(
            spec,
            self.device,
            gpu=self.gpu,
            overrides=self.overrides,
            tuned_tables=self.tuned_tables,
        )
        scorer.check_every_plan()
        return scorer
