"""Launches one layer of dense decode on a schedule: the attention kernel, then the merge."""

import math

from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached
from sglang_wavefill.ops.common.merge import COARSE, FINE, MEDIUM, merge_launcher
from sglang_wavefill.ops.common.partials import partials_in
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options, strided
from sglang_wavefill.ops.dense.kernels.portable import dense_portable

from .params import DenseParams
from .plan import DensePlan

KERNEL_NAMES = ("dense_mma", "dense_wgmma", "dense_portable")
# The interpreter's time grows with the count of tiles, and a GPU's shared memory with their keys.
PORTABLE_TILE = 128 if INTERPRETED else 16


def describe(plan: DensePlan, use_gluon: bool) -> str:
    """Name the kernel and its partitions, for a message."""
    kernel = ("wide" if plan.config.wide else "tuned") if use_gluon else "plain"
    return f"the {kernel} kernel at BLOCK_H={plan.config.block_h} on {plan.partitions} parts"


def suits_gluon_kernel(params: DenseParams, out: Tensor) -> bool:
    """Return whether every pointer and stride is 16-byte aligned, as `cp.async` requires."""
    return all(
        (tensor.data_ptr() | (tensor.stride(0) | tensor.stride(1)) * tensor.element_size()) % 16
        == 0
        for tensor in (params.q, params.q_rope, params.k, params.v_or_rope, out)
        if tensor is not None
    )


def launch_dense(
    params: DenseParams, out: Tensor, schedule: Tensor, scratch: Tensor, plan: DensePlan,
    use_gluon: bool, *, lse: Tensor | None = None,
    compile_only: bool = False, binder: Binder = bind_uncached,
) -> tuple[CompiledKernel, CompiledKernel]:  # fmt: skip
    """Launch the attention kernel and the merge into `out`, `[rows, heads, v_dim]`.

    It allocates nothing and never synchronises. The arguments must have been validated.

    `schedule` must hold the schedule of `params.indptr` on `plan.partitions` partitions.
    `lse`, contiguous float32 `[rows, heads]`, gets each row's natural log-sum-exp, with its sink.
    It selects other binaries, so a caching `binder` must tell calls with it from those without.
    """
    attend, merge, partials, slots, batch = binder(
        _bind, params, out, scratch, plan, use_gluon, compile_only
    )
    # An MLA without RoPE columns reads none, but needs something to point at.
    q_rope, v_or_rope = (
        (params.q_rope, params.v_or_rope) if params.v_or_rope.shape[2] else (params.q, params.k)
    )
    results = params.sinks, strided(out), lse, partials
    kernel = attend(
        strided(params.q), strided(q_rope), strided(params.k), strided(v_or_rope), slots,
        params.indptr, params.indices, schedule, *results,
        float(params.scale), params.cap, float(params.v_scale), params.live_scales,
        params.window or None,
    )  # fmt: skip
    return kernel, merge(schedule, params.indptr, *results, batch)


def _bind(
    params: DenseParams,
    out: Tensor,
    scratch: Tensor,
    plan: DensePlan,
    use_gluon: bool,
    compile_only: bool,
) -> tuple[Launcher, Launcher, tuple[Tensor, Tensor], int, int]:
    """Return both launchers, the views of partial results, and the counts of slots and requests."""
    heads, (slots, kv_heads, dim) = params.q.shape[1], params.k.shape
    config = plan.config
    if use_gluon:
        # Gluon is imported late, so that a change in its API cannot break the portable kernel.
        from sglang_wavefill.ops.dense.kernels.mma import dense_mma
        from sglang_wavefill.ops.dense.kernels.wgmma import dense_wgmma

        kernel, block_h = dense_wgmma if config.wide else dense_mma, config.block_h
        constants = {"TILE": config.tile, "STAGES": config.stages, "num_warps": config.warps}
    else:
        kernel, block_h, constants = dense_portable, 16, {"TILE": PORTABLE_TILE, "num_warps": 4}
    attend = Launcher(
        kernel, HEADS=heads, GROUP=heads // kv_heads, TOKENS=params.tokens,
        DIM=dim, V_OR_ROPE_DIM=params.v_or_rope.shape[2], BLOCK_H=block_h,
        grid=(kv_heads * math.ceil(heads // kv_heads * params.tokens / block_h), plan.partitions),
        num_stages=1, **constants, **launch_options(compile_only),
    )  # fmt: skip
    fp8_mla = params.q_rope is not None and params.k.element_size() == 1
    merge_config = COARSE if config.wide else MEDIUM if fp8_mla and heads >= 16 else FINE
    merge = merge_launcher(
        out, plan.partitions, params.tokens, merge_config, compile_only=compile_only
    )
    partials = partials_in(scratch, 2 * plan.partitions * params.tokens, out)
    return attend, merge, partials, slots, params.batch
