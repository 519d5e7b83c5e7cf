"""The inputs on which indexer kernels are checked and timed."""

from dataclasses import dataclass
from functools import partial

import torch

from ...decode.indexer.check import comparable
from ...decode.indexer.scorer import Scorer
from ...decode.indexer.synthetic import random_call
from ...decode.verdict import relative_error
from ...kernels.indexer.call import PAGE_KEYS
from ...kernels.indexer.reference import indexer_reference
from ...planner.indexer import KEY_BYTES, Indexer, IndexerPlan
from ...planner.layers import Contexts
from ...planner.occupancy import ceil_div
from ..timing import LAYERS, Call, copies_for
from .rivals import Score

SPREAD = 64
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Case:
    indexer: Indexer
    batch: int
    contexts: Contexts
    """The longest request is the first."""
    context_limit: int
    uneven: bool = False
    """The others' contexts are spread evenly on a log scale, down to 1 / SPREAD of theirs."""

    def lengths(self) -> list[int]:
        shrink = (SPREAD ** (i * GOLDEN_RATIO % 1 * self.uneven) for i in range(1, self.batch))
        contexts = [self.contexts.longest, *(int(self.contexts.most / each) for each in shrink)]
        return [max(context // self.indexer.ratio, self.indexer.tokens) for context in contexts]

    @property
    def key_bytes(self) -> int:
        return sum(self.lengths()) * KEY_BYTES

    def __str__(self) -> str:
        return f"the {self.indexer} at batch {self.batch}, up to {self.contexts.longest} tokens"


class Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        width = ceil_div(case.context_limit, case.indexer.ratio * PAGE_KEYS.value)
        # No NaN in unused slots: a stock kernel that reads whole pages may not expect any.
        self.case, self.step = (
            case,
            random_call(case.indexer, case.lengths(), device, width, unused=0),
        )
        self._pages = [self.step.pages.clone() for _ in range(copies_for(case.key_bytes))]
        checked = {0, case.batch // 2, case.batch - 1}
        self._references = {r: indexer_reference(self.step.requests(r, r + 1)) for r in checked}

    def ours(self, scorer: Scorer, plan: IndexerPlan) -> Score:
        step = self.step
        rest = (step.weights, step.lengths, step.page_table, step.most_keys)
        return lambda pages: scorer.logits(plan, step.q, pages, *rest)

    def error_of(self, score: Score) -> float:
        result = score(self.step.pages).unflatten(0, (self.case.batch, -1))
        return max(
            relative_error(*comparable(result[r], each)) for r, each in self._references.items()
        )

    def calls(self, score: Score) -> list[Call]:
        return [partial(score, self._pages[i % len(self._pages)]) for i in range(LAYERS)]
