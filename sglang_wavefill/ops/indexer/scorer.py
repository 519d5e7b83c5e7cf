"""`IndexerScorer`: plan, prepare and run for the logits of V4's and DSA's indexer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.interface import custom_op
from sglang_wavefill.ops.common.operation import Operation, recall
from sglang_wavefill.ops.common.validate import expect_instance, expect_tensor
from sglang_wavefill.planner.plan import FORCED, TunedLookup

from .arguments import allocate_logits, expect_logits, expect_params
from .config import KernelConfig
from .launch import launch_indexer
from .params import IndexerParams
from .plan import IndexerPlan, plan_indexer
from .selftest import check_plan
from .spec import KEY_DIM, IndexerSpec


class KernelKey(NamedTuple):
    """What selects the indexer's binaries."""

    spec: IndexerSpec
    config: KernelConfig


class IndexerMetadata(NamedTuple):
    """One step's keys, for all layers of one spec."""

    plan: IndexerPlan
    lengths: Tensor
    page_table: Tensor


class IndexerScorer(Operation[IndexerSpec, KernelKey]):
    """Scores an indexer's keys. It has no workspace, so any streams may share it.

    Args:
        spec: The indexer's shape, or a list of shapes.
        device: The GPU.
        selftest: Whether to check each kernel against float64 before its first use.
        tuned_tables: Measured choices, which take the place of the default rule.
    """

    spec_type = IndexerSpec

    def __init__(
        self, spec: IndexerSpec | Sequence[IndexerSpec], device: torch.device | str, *,
        selftest: bool = True, tuned_tables: TunedLookup | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(spec, device, selftest=selftest, **options)
        self.tuned_tables = tuned_tables
        self._binder = CachingBinder()
        self._plans: dict[tuple[IndexerSpec, int], IndexerPlan] = {}

    def check_every_plan(self) -> None:
        """Compile and self-test all that any plan can launch, or raise `Unsupported`.

        The portable kernel never stands in here, because stock's is faster.
        """
        try:
            plans = [plan_indexer(self.gpu, spec, 1, self.overrides) for spec in self.specs]
        except BadInput as error:
            raise Unsupported(str(error)) from None
        batches = self.tuned_tables.by_batch if self.tuned_tables else ()
        plans += [self.plan(batch, spec) for spec in self.specs for batch in batches]
        for plan in plans:
            self._check_once(KernelKey(plan.spec, plan.config))

    def plan(self, batch: int, spec: IndexerSpec | None = None) -> IndexerPlan:
        """Choose the launch for so many requests. With several specs, say which."""
        spec = self._choose_spec(batch, spec)
        if (plan := self._plans.get((spec, batch))) is None:
            plan = plan_indexer(self.gpu, spec, batch, self.overrides, self.tuned_tables)
            self._plans[spec, batch] = plan
        return plan

    def prepare(self, plan: IndexerPlan, lengths: Tensor, page_table: Tensor) -> IndexerMetadata:
        """Record a step's keys. Nothing is launched, because each CTA schedules itself."""
        expect_instance("plan", plan, IndexerPlan)
        return IndexerMetadata(plan, lengths, page_table)

    def run(
        self, meta: IndexerMetadata, q: Tensor, pages: Tensor, weights: Tensor, *,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Return one layer's logits.

        The arguments are those of `indexer_logits`. A bad one raises `ValueError` at once.
        """
        expect_instance("meta", meta, IndexerMetadata)
        plan, lengths, page_table = meta
        if out is None:
            out = allocate_logits(q, page_table)
        if torch.compiler.is_dynamo_compiling():
            _run(self._identify(plan), lengths, page_table, q, pages, weights, out)
            return out
        params = IndexerParams(q, pages, weights, lengths, page_table)
        layout = plan, layout_of(q, pages, weights, lengths, page_table, out)
        with self._on_device:
            if self._binder.layout != layout:
                self._admit(plan, params, out)
                self._binder.expect(layout)
            if out.numel() and page_table.numel():
                launch_indexer(params, out, plan, self.use_gluon, binder=self._binder)
        return out

    def _admit(self, plan: IndexerPlan, params: IndexerParams, out: Tensor) -> None:
        """Raise unless the kernel is right for calls like this one."""
        q, table, spec = params.q, params.page_table, plan.spec
        shape = plan.batch * spec.tokens, spec.heads, KEY_DIM
        expect_tensor("q", q, (torch.float8_e4m3fn,), shape, self.device)
        expect_tensor("page_table", table, (torch.int32,), (plan.batch, "width"), self.device)
        expect_params(params)
        expect_logits(out, q)
        self._check_once(KernelKey(spec, plan.config))

    def _measure_error(self, key: KernelKey, use_gluon: bool) -> float:
        return check_plan(IndexerPlan(self.gpu, key.spec, 1, key.config, FORCED), self.device)


@custom_op("indexer_run", mutates=("out",))
def _run(
    identity: list[int], lengths: Tensor, page_table: Tensor,
    q: Tensor, pages: Tensor, weights: Tensor, out: Tensor,
) -> None:  # fmt: skip
    scorer, plan = recall(identity)
    scorer.run(scorer.prepare(plan, lengths, page_table), q, pages, weights, out=out)
