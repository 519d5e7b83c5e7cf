"""Launches one layer of dense decode on a schedule: the attention kernel, then the merge."""

import math
from dataclasses import dataclass

from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_afresh
from sglang_wavefill.ops.common.merge import COARSE, FINE, MEDIUM, merge_launcher
from sglang_wavefill.ops.common.partials import partials_in
from sglang_wavefill.ops.common.scheduler import SchedulerConfig
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options, strided
from sglang_wavefill.ops.dense.kernels.portable import dense_plain

from .params import DenseParams
from .plan import CHANGE_KEYS, DensePlan

KERNEL_NAMES = ("dense_tuned", "dense_wide", "dense_plain")
# The interpreter's time goes by the tile, and a GPU's shared memory by the key.
PLAIN_TILE = 128 if INTERPRETED else 16


@dataclass(frozen=True)
class DenseLaunch:
    """Everything about a launch that is settled before its tensors are known."""

    tuned: bool
    parts: int
    block_h: int
    warps: int
    tile: int
    stages: int
    wide: bool = False

    def __str__(self) -> str:
        kernel = ("wide" if self.wide else "tuned") if self.tuned else "plain"
        return f"the {kernel} kernel at BLOCK_H={self.block_h} on {self.parts} parts"


def suits_tuned_kernel(call: DenseParams, out: Tensor) -> bool:
    """It moves 16 bytes at a time."""
    return all(
        (tensor.data_ptr() | (tensor.stride(0) | tensor.stride(1)) * tensor.element_size()) % 16
        == 0
        for tensor in (call.q, call.q_rope, call.k, call.v_or_rope, out)
        if tensor is not None
    )


def launch_dense(
    call: DenseParams, out: Tensor, table: Tensor, scratch: Tensor, launch: DenseLaunch, *,
    compile_only: bool = False, binder: Binder = bind_afresh,
) -> tuple[CompiledKernel, CompiledKernel]:  # fmt: skip
    """Allocates nothing and never synchronises. The arguments must have been validated.

    `table` must hold the schedule of `call.indptr` on `launch.parts` parts.
    """
    attend, merge, partials, slots, batch = binder(_bind, call, out, scratch, launch, compile_only)
    # An MLA without RoPE columns reads none, but needs something to point at.
    q_rope, second = (call.q_rope, call.v_or_rope) if call.v_or_rope.shape[2] else (call.q, call.k)
    results = call.sinks, strided(out), partials
    kernel = attend(
        strided(call.q), strided(q_rope), strided(call.k), strided(second), slots,
        call.indptr, call.indices, table, *results,
        float(call.scale), call.cap, float(call.v_scale), call.live_scales, call.window or None,
    )  # fmt: skip
    return kernel, merge(table, call.indptr, *results, batch)


def _bind(
    call: DenseParams, out: Tensor, scratch: Tensor, launch: DenseLaunch, compile_only: bool
) -> tuple[Launcher, Launcher, tuple[Tensor, Tensor], int, int]:
    heads, (slots, kv_heads, dim) = call.q.shape[1], call.k.shape
    if launch.tuned:
        from sglang_wavefill.ops.dense.kernels.mma import (
            dense_tuned,  # Late: Gluon's API moves, and plain must not care.
        )
        from sglang_wavefill.ops.dense.kernels.wgmma import dense_wide

        kernel, block_h = dense_wide if launch.wide else dense_tuned, launch.block_h
        tiling = {"TILE": launch.tile, "STAGES": launch.stages, "num_warps": launch.warps}
    else:
        kernel, block_h, tiling = dense_plain, 16, {"TILE": PLAIN_TILE, "num_warps": 4}
    attend = Launcher(
        kernel, HEADS=heads, GROUP=heads // kv_heads, TOKENS=call.tokens,
        DIM=dim, SECOND_DIM=call.v_or_rope.shape[2], BLOCK_H=block_h,
        grid=(kv_heads * math.ceil(heads // kv_heads * call.tokens / block_h), launch.parts),
        num_stages=1, **tiling, **launch_options(compile_only),
    )  # fmt: skip
    fp8_mla = call.q_rope is not None and call.k.element_size() == 1
    grain = COARSE if launch.wide else MEDIUM if fp8_mla and heads >= 16 else FINE
    merge = merge_launcher(out, launch.parts, call.tokens, grain, compile_only=compile_only)
    partials = partials_in(scratch, 2 * launch.parts * call.tokens, out)
    return attend, merge, partials, slots, call.batch


def cutting_of(plan: DensePlan) -> SchedulerConfig:
    return SchedulerConfig(plan.parts, plan.least_keys, CHANGE_KEYS)


def launch_of(plan: DensePlan, tuned: bool) -> DenseLaunch:
    tiling = plan.tiling
    shape = (tiling.block_h, tiling.warps, tiling.tile, tiling.stages)
    return DenseLaunch(tuned, plan.parts, *shape, tiling.wide)
