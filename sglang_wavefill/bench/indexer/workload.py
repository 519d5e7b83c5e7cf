"""The inputs on which indexer kernels are checked and timed."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...decode.indexer.check import comparable
from ...decode.indexer.scorer import Scorer
from ...decode.indexer.synthetic import random_call
from ...decode.verdict import relative_error
from ...kernels.indexer.call import PAGE_KEYS
from ...kernels.indexer.reference import indexer_reference
from ...planner.indexer import KEY_BYTES, Indexer
from ...planner.indexer_plan import IndexerPlan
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
        self.case = case
        # No NaN in unused slots: a stock kernel that reads whole pages may not expect any.
        self.step = random_call(case.indexer, case.lengths(), device, width, unused=0)
        pages = self.step.pages
        self._pages = [pages, *(pages.clone() for _ in range(copies_for(case.key_bytes) - 1))]
        checked = {0, case.batch // 2, case.batch - 1}
        self._references = {r: indexer_reference(self.step.requests(r, r + 1)) for r in checked}

    def ours(self, scorer: Scorer, plan: IndexerPlan) -> Score:
        step = self.step
        rest = (step.weights, step.lengths, step.page_table, step.most_keys)
        return lambda pages: scorer.logits(plan, step.q, pages, *rest)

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
    """How far, by the reference, the best key that a row's top-k leaves out is above its worst.

    It is in units of the row's RMS, and 0 if the choice is the reference's own.

    >>> reference = torch.tensor([1.0, -1.0, 1.0, torch.nan])
    >>> [top_k_gap(torch.tensor(logits), reference, 1) for logits in ([0, 0, 5, 9], [0, 5, 0, 9])]
    [0.0, 2.0]
    """
    if (length := int((~reference.isnan()).sum())) <= top_k:
        return 0.0
    ranked = reference[logits[:length].argsort(descending=True)]
    gap = ranked[top_k:].max() - ranked[:top_k].min()
    return max(float(gap / ranked.square().mean().sqrt()), 0.0)
