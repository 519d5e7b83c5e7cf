"""`FusedBlock`: checks a model's pieces, and then runs them in each CUDA graph that it captures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.ops.block.plan import MAX_ROWS, BlockPlan, plan_block
from sglang_wavefill.ops.block.selftest import check_piece
from sglang_wavefill.planner.devices import Gpu

from .layers import Layers, Swaps

EngineLayers = TypeVar("EngineLayers", bound=Layers)


class FusedBlock(ABC, Generic[EngineLayers]):
    """The fused block of one rank's model. Building one raises `Unsupported` if it cannot run."""

    _switches: Sequence[str] = ()

    def __init__(self, model: Any, layers: EngineLayers, gpu: Gpu, setting: bool | None) -> None:
        self._model, self._layers, self._gpu, self._setting = model, layers, gpu, setting
        self.refused: dict[str, str] = {}
        """The reason for each piece that stays stock though its plan would run it."""
        self.checked_error = 0.0

    @abstractmethod
    def _captures_decode(self, *args: Any, **options: Any) -> bool:
        """Return whether a step that decodes or verifies is going into a CUDA graph.

        The arguments are those of the model's `forward`, after the tokens and their positions.
        """

    @abstractmethod
    def _swaps(self, plan: BlockPlan) -> Swaps:
        """Yield the changes to the engine that make it follow `plan`."""

    def plan(self, rows: int) -> BlockPlan:
        specs = self._layers.specs
        return plan_block(self._gpu, specs, rows, self._setting, self.refused, self._switches)

    def launches(self) -> dict[str, dict[int, str]]:
        """Return each piece that is ours, with its tile at each number of rows where it is."""
        launches: dict[str, dict[int, str]] = {}
        for rows in range(1, MAX_ROWS + 1):
            for kind, tile in self.plan(rows).launches.items():
                launches.setdefault(kind, {})[rows] = tile
        return launches

    @torch.no_grad()
    def check(self) -> None:
        """Compile and check every launch that a plan has, and refuse the pieces that fail.

        Each runs on its first layer's weights, at the most rows that it is planned for.
        """
        planned = (self.plan(rows).ours.values() for rows in range(1, MAX_ROWS + 1))
        for plan in {(p.spec, p.config): p for pieces in planned for p in pieces}.values():
            instance = next(self._layers.instances(plan.spec), None)  # A stage may have none.
            if plan.label in self.refused or not instance:
                continue
            try:
                self.checked_error = max(self.checked_error, check_piece(plan, *instance))
            except Unsupported as failure:
                self._refuse(plan.label, str(failure))

    def keep_only(self, kinds: set[str], reason: str) -> None:
        for kind in self.launches().keys() - kinds:
            self._refuse(kind, reason)

    def install(self) -> None:
        """Wrap the model's `forward`. This is the block's only lasting change to the engine."""
        stock: Callable[..., Any] = self._model.forward

        @wraps(stock)  # SGLang reads its signature.
        def forward(input_ids: Tensor, positions: Tensor, *args: Any, **options: Any) -> Any:
            # Pieces are timed in CUDA graphs, so they run only there.
            graphed = len(positions) and self._captures_decode(*args, **options)
            with ExitStack() as swapped:
                if graphed and (plan := self._logged_plan(len(positions))).launches:
                    for swap in self._swaps(plan):
                        swapped.enter_context(swap)
                return stock(input_ids, positions, *args, **options)

        self._model.forward = forward

    def _logged_plan(self, rows: int) -> BlockPlan:
        plan = self.plan(rows)
        if rows not in publisher.status.fused_block:
            summaries = [*(piece.summary() for piece in plan.ours.values()), *plan.switches]
            logger.info(f"wavefill block, {rows} rows: {'; '.join(summaries) or 'all stock'}")
            publisher.set_fused_block(rows, plan.launches)
        return plan

    def _refuse(self, kind: str, reason: str) -> None:
        if kind in self.launches():
            self.refused[kind] = reason
            warn_once(f"keeping the stock {kind}: {reason}")
