"""What an engine's dense backend holds: checked kernels, and scratch of its own."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...errors import Unsupported
from ...kernels.balanced.schedule import launch_schedule
from ...kernels.dense.call import DenseCall
from ...kernels.dense.launch import DenseLaunch, launch_dense, suits_tuned_kernel
from ...kernels.dispatch import CachingBinder, layout_of
from ...planner.dense.layers import DenseLayer
from ...planner.dense.plan import DensePlan, plan_dense, scratch_bound
from ...planner.devices import Gpu
from ...planner.pins import Pins
from ..verdict import tuned_or_plain
from .check import check_kind
from .kind import Kind, cutting_of, kind_of, launch_of


@dataclass(frozen=True)
class Schedule:
    """One step's division of the work, for all layers of one shape."""

    plan: DensePlan
    launch: DenseLaunch
    table: Tensor


class DenseDecoder:
    """Once built, it allocates only results. Use each on one stream.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(self, gpu: Gpu, device: torch.device, kinds: Collection[Kind], pins: Pins) -> None:
        self.gpu, self.pins = gpu, pins
        self.layers = list(dict.fromkeys(kind.layer for kind in kinds))
        self._check = partial(check_kind, gpu=gpu, pins=pins, device=device)
        self.tuned, self._errors = tuned_or_plain(
            lambda tuned: {kind: self._check(kind, tuned=tuned) for kind in kinds}, pins
        )
        size = max(scratch_bound(layer, pins) for layer in self.layers)
        self.scratch = torch.empty(size, dtype=torch.uint8, device=device)
        # By window, because full and window layers alternate.
        self._binders: dict[int, CachingBinder] = defaultdict(CachingBinder)
        self._schedule_binder = CachingBinder()

    @property
    def checked_error(self) -> float:
        return max(self._errors.values())

    def plan(self, layer: DenseLayer, batch: int) -> DensePlan:
        return plan_dense(self.gpu, layer, batch, self.pins)

    def schedule(self, plan: DensePlan, indptr: Tensor, entries: int, table: Tensor) -> Schedule:
        binder = self._schedule_binder.expect((indptr.dtype, table.data_ptr() % 16))
        launch_schedule(indptr, entries, table, cutting_of(plan), binder=binder)
        return Schedule(plan, launch_of(plan, self.tuned), table)

    def decode(self, schedule: Schedule, call: DenseCall, out: Tensor | None = None) -> Tensor:
        """Raises `Unsupported`, before any launch, for a call that it cannot vouch for."""
        plan = schedule.plan
        if call.window != plan.layer.masked_window:
            call = replace(call, window=plan.layer.masked_window)
        if out is None:
            out = call.q.new_empty(call.out_shape)
        binder = self._binders[plan.layer.window]
        if binder.layout != (layout := (plan, call.layout, layout_of(out, schedule.table))):
            self._require_servable(plan, call, out)
            binder.expect(layout)
        launch_dense(call, out, schedule.table, self.scratch, schedule.launch, binder=binder)
        return out

    def _require_servable(self, plan: DensePlan, call: DenseCall, out: Tensor) -> None:
        kind, rows = kind_of(call, plan.layer.window), plan.batch * plan.layer.tokens
        if (kind.layer, len(call.q)) != (plan.layer, rows):
            raise Unsupported(
                f"it is {len(call.q)} rows of {kind.layer}, not {rows} of {plan.layer}"
            )
        if kind not in self._errors:  # Such as sinks that the model did not announce.
            self._errors[kind] = self._check(kind, tuned=self.tuned)
        if (out.shape, out.dtype, out.stride(2)) != (call.out_shape, call.q.dtype, 1):
            raise Unsupported(f"its result is not {call.out_shape} in {call.q.dtype}")
        if not suits_tuned_kernel(call, out):
            raise Unsupported("its queries or its cache are not aligned to 16 bytes")
