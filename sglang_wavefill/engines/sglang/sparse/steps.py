"""Which steps of a sparse model are ours, how their rows fall into requests, and their plans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled

from ....planner.indexer import IndexerPlan
from ....planner.layers import Layer
from ....planner.plan import Plan
from ...report import report_batch


class Shape(NamedTuple):
    """A step's rows. Where requests bring unequal numbers of tokens, each row counts as one."""

    batch: int
    tokens: int


def is_served(forward_batch: Any) -> bool:
    """A verified token has index lists of its own, so it is attended as a decoded one is."""
    mode = forward_batch.forward_mode
    return bool(mode.is_decode() or mode.is_target_verify())


class Steps:
    def __init__(self, stock: Any, layers: Sequence[Layer]) -> None:
        drafts = stock.speculative_num_draft_tokens
        self.verified_tokens: int = drafts if drafts and not ragged_verify_compact_enabled() else 1
        self._kinds = [layer.kind for layer in layers]
        self._plans: dict[Shape, dict[str, Plan | IndexerPlan]] = {}

    def shape(self, forward_batch: Any, rows: int) -> Shape:
        verifies = forward_batch.forward_mode.is_target_verify()
        if verifies and rows == forward_batch.batch_size * self.verified_tokens:
            return Shape(forward_batch.batch_size, self.verified_tokens)
        return Shape(rows, 1)

    def report(self, shape: Shape, kind: str, plan: Plan | IndexerPlan) -> None:
        """One line for each shape, once each kind of attention has met it. Indexers run sooner."""
        plans = self._plans.setdefault(shape, {})
        if kind not in plans:
            plans[kind] = plan
            if plans.keys() >= set(self._kinds):
                in_order = [plans[each] for each in dict.fromkeys([*self._kinds, *plans])]
                report_batch(in_order, shape.tokens)
