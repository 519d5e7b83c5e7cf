"""`FusedBlock`: checks a model's pieces, and then runs them in each CUDA graph that it captures."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.compat import leaves_post_and_pre_apart
from sglang_wavefill.engines.sglang.support import is_served
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.ops.block.plan import MAX_ROWS, SIDE_STREAMS, BlockPlan, plan_block
from sglang_wavefill.ops.block.selftest import check_piece
from sglang_wavefill.ops.block.spec import HyperConnectionSpec
from sglang_wavefill.planner.devices import Gpu

from .model import V4Layers
from .seams import swapped_in


class FusedBlock:
    """The fused block of one rank's model. Raises `Unsupported` if it cannot run there."""

    def __init__(self, model: Any, gpu: Gpu, setting: bool | None) -> None:
        if not check_cuda_graph_backend(Phase.DECODE, Backend.FULL):
            raise Unsupported("decode is not captured in full CUDA graphs")
        self._model, self._layers, self._gpu, self._setting = model, V4Layers(model), gpu, setting
        self.refused: dict[str, str] = {}
        """The reason for each piece that stays stock though its plan would run it."""
        self.checked_error = 0.0
        if not (self._layers.layers[0].use_fused_mhc_post_pre or leaves_post_and_pre_apart()):
            self._refuse(HyperConnectionSpec.kind, "SGLang's own joined post and pre is turned off")
        if not envs.SGLANG_OPT_USE_MULTI_STREAM_OVERLAP.get():
            self._refuse(SIDE_STREAMS, "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP is off")

    def plan(self, rows: int) -> BlockPlan:
        return plan_block(self._gpu, self._layers.specs, rows, self._setting, self.refused)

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
            if plan.label in self.refused:
                continue
            try:
                error = check_piece(plan, *next(self._layers.instances(plan.spec)))
                self.checked_error = max(self.checked_error, error)
            except Unsupported as failure:
                self._refuse(plan.label, str(failure))

    def keep_only(self, kinds: set[str], reason: str) -> None:
        for kind in self.launches().keys() - kinds:
            self._refuse(kind, reason)

    def install(self) -> None:
        """Wrap the model's `forward`. This is the block's only lasting change to the engine."""
        stock: Callable[..., Any] = self._model.forward

        @wraps(stock)  # SGLang reads its signature.
        def forward(
            input_ids: Tensor, positions: Tensor, forward_batch: Any, *args: Any, **options: Any
        ) -> Any:
            if not (plan := self._plan_of_step(forward_batch, len(positions))):
                return stock(input_ids, positions, forward_batch, *args, **options)
            with swapped_in(self._layers, plan):
                return stock(input_ids, positions, forward_batch, *args, **options)

        self._model.forward = forward

    def _plan_of_step(self, forward_batch: Any, rows: int) -> BlockPlan | None:
        """Return the plan of a step that has a piece of ours, and log it the first time.

        Pieces are timed in CUDA graphs, so they run only there.
        """
        if not (get_is_capture_mode() and rows and is_served(forward_batch)):
            return None
        plan = self.plan(rows)
        if rows not in publisher.status.fused_block:
            summaries = [*(piece.summary() for piece in plan.ours.values()), *plan.switches]
            logger.info(f"wavefill block, {rows} rows: {'; '.join(summaries) or 'all stock'}")
            publisher.set_fused_block(rows, plan.launches)
        return plan if plan.launches else None

    def _refuse(self, kind: str, reason: str) -> None:
        if kind in self.launches():
            self.refused[kind] = reason
            warn_once(f"keeping the stock {kind}: {reason}")
