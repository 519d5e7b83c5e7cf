"""What selects a dense binary, and a plan in the kernels' own terms."""

from dataclasses import dataclass

import torch

from ...kernels.balanced.schedule import Cutting
from ...kernels.dense.call import DenseCall
from ...kernels.dense.launch import DenseLaunch
from ...planner.dense.layers import DenseLayer
from ...planner.dense.plan import CHANGE_KEYS, DensePlan
from .arguments import layer_of


@dataclass(frozen=True)
class Kind:
    layer: DenseLayer
    dtype: torch.dtype
    cache_dtype: torch.dtype
    capped: bool = False
    sinks_dtype: torch.dtype | None = None
    live_scales: bool = False


def kind_of(call: DenseCall, window: int = 0) -> Kind:
    return Kind(
        layer_of(call, window),
        dtype=call.q.dtype,
        cache_dtype=call.first.dtype,
        capped=call.cap is not None,
        sinks_dtype=None if call.sinks is None else call.sinks.dtype,
        live_scales=call.live_scales is not None,
    )


def cutting_of(plan: DensePlan) -> Cutting:
    return Cutting(plan.parts, plan.least_keys, CHANGE_KEYS)


def launch_of(plan: DensePlan, tuned: bool) -> DenseLaunch:
    tiling = plan.tiling
    shape = (tiling.block_h, tiling.warps, tiling.tile, tiling.stages)
    return DenseLaunch(tuned, plan.parts, *shape, tiling.wide)
