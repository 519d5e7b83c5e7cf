"""Scores a sparse model's keys with our kernel, on the operands that any engine's kernel takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.indexer.arguments import allocate_padded_logits
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides, indexer_overrides_warning
from sglang_wavefill.planner.plan import Route, TunedLookup

from .indexer_agreement import OUTVOTED, IndexerAgreement
from .indexer_routes import KeepStockIndexer, spec_for_tokens
from .report import PlanLog, StepShape


class IndexerOperands(NamedTuple):
    """The indexer's inputs as the engine holds them. All but `pages` have a row per token."""

    q: Tensor
    pages: Tensor
    weights: Tensor
    lengths: Tensor
    page_table: Tensor
    """It may instead have a row per request."""
    columns: int


class IndexerRunner:
    """Runs a model's indexer on a checked scorer.

    Raises `Unsupported` if the kernel fails the start-up check, and `KeepStockIndexer` if another
    rank leaves it no batch. The server verifies `tokens` for each request.
    """

    def __init__(
        self, specs: Sequence[IndexerSpec], device: torch.device, gpu: Gpu, overrides: Overrides,
        tuned_tables: TunedLookup, tokens: int, log: PlanLog,
    ) -> None:  # fmt: skip
        if overrides.of_indexer:
            warn_once(indexer_overrides_warning(overrides))
        self._scorer = IndexerScorer(
            specs, device, gpu=gpu, overrides=overrides, tuned_tables=tuned_tables
        )
        self._scorer.check_every_plan()
        self._agreement = IndexerAgreement(self._scorer, tokens)
        if self._agreement.is_outvoted:
            raise KeepStockIndexer(OUTVOTED.reason)
        self.specs, self._log = specs, log

    def describe(self) -> str:
        heads = self.specs[0].heads
        return f"indexer for {heads} heads, checked to {self._scorer.checked_error:.1e}"

    def score(self, operands: IndexerOperands, shape: StepShape, tokens: int) -> Tensor | None:
        """Return the `[rows, columns]` logits, or `None` if the plan routes the batch to stock.

        The rows come in runs of `tokens`, each of which is known to be one request's.
        """
        q, pages, weights, lengths, page_table, columns = operands
        spec = spec_for_tokens(self.specs[0], tokens)
        plan = self._agreement.plan(len(q) // spec.tokens, spec)
        try:
            if not plan.route.ours:
                return None
            if len(page_table) != plan.batch:
                # A request's last token is the one whose row must list all of its pages.
                page_table = page_table[spec.tokens - 1 :: spec.tokens]
            meta = self._scorer.prepare(plan, lengths.flatten(), page_table)
            out = allocate_padded_logits(q, columns)
            return self._scorer.run(meta, q, pages.flatten(1), weights, out=out)
        except Unsupported as error:
            plan = replace(plan, route=Route(False, str(error)))
            raise
        finally:
            self._log.note(shape, spec.kind, plan)
