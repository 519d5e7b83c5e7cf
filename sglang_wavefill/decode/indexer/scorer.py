"""What an engine's backend holds for the indexer: checked binaries, and a plan for each batch."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product, starmap

import torch
from torch import Tensor

from ...errors import BadInput, Unsupported
from ...kernels.dispatch import CachingBinder, layout_of
from ...kernels.indexer.call import IndexerCall
from ...kernels.indexer.launch import launch_indexer
from ...planner.devices import Gpu
from ...planner.indexer import Indexer
from ...planner.indexer_plan import IndexerPlan, plan_indexer
from ...planner.occupancy import ceil_div
from ...planner.pins import Pins
from ...planner.tables.shelf import Shelf
from .arguments import validate_indexer
from .check import check_plan
from .launches import launch_of

# As DeepGEMM pads its rows, which top-k kernels rely on for their wide loads.
ROW_GRAIN = 256


class Scorer:
    """Once built, it compiles nothing and allocates only results. Any streams may share it.

    Raises `Unsupported` if the kernel fails the start-up check, or the pins do not fit.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, indexers: Sequence[Indexer], pins: Pins,
        shelf: Shelf | None = None,
    ) -> None:  # fmt: skip
        self.gpu, self.pins = gpu, pins
        self._binder = CachingBinder()
        self.plan = cache(partial(plan_indexer, gpu, pins=pins, shelf=shelf))
        try:
            plans = [plan_indexer(gpu, indexer, 1, pins) for indexer in indexers]
        except BadInput as error:
            raise Unsupported(str(error)) from None
        plans += starmap(self.plan, product(indexers, shelf.by_batch if shelf else ()))
        binaries = {(plan.indexer, plan.tiling): plan for plan in plans}
        self.checked_error = max(check_plan(plan, device) for plan in binaries.values())

    def logits(
        self, plan: IndexerPlan, q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor,
        page_table: Tensor, columns: int,
    ) -> Tensor:  # fmt: skip
        """Raises `Unsupported`, before any launch, for tensors that the check did not cover."""
        call = IndexerCall(q, pages, weights, lengths, page_table)
        layout = plan, columns, layout_of(q, pages, weights, lengths, page_table)
        if self._binder.layout != layout:
            _require_servable(plan, call)
            self._binder.expect(layout)
        out = weights.new_empty(len(q), ceil_div(columns, ROW_GRAIN) * ROW_GRAIN)[:, :columns]
        launch_indexer(call, out, launch_of(plan), binder=self._binder)
        return out


def _require_servable(plan: IndexerPlan, call: IndexerCall) -> None:
    try:
        validate_indexer(call)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    q, indexer = call.q, plan.indexer
    planned = plan.batch, plan.batch * indexer.tokens, indexer.heads
    if (len(call.page_table), *q.shape[:2]) != planned:
        raise Unsupported(f"q is {list(q.shape)}, not {plan.batch} requests of a {indexer}")
