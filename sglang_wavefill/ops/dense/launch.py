"""Launches one layer of dense decode on a schedule: the attention kernel, then the merge."""

from functools import partial
from typing import Any

from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached, launch_side_by_side
from sglang_wavefill.ops.common.merge import COARSE, FINE, MEDIUM, MergeConfig, merge_launcher
from sglang_wavefill.ops.common.partials import partials_in
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options, strided
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.planner.waves import ceil_div

from .config import KernelConfig
from .kernels.portable import dense_portable
from .params import DenseParams
from .plan import DensePlan
from .sharing.launch import KERNEL_NAMES as SHARING_KERNELS
from .sharing.merge import merge_shared

KERNEL_NAMES = ("dense_mma", "dense_tall", "dense_portable", *SHARING_KERNELS)
# With more, the merge's idle CTAs slow a step that shares nothing. With fewer, they take turns.
MERGE_CTAS = 2_048
# The interpreter's time grows with the count of tiles, and a GPU's shared memory with their keys.
PORTABLE_TILE = 128 if INTERPRETED else 16


def describe(plan: DensePlan, use_gluon: bool) -> str:
    """Name the kernel and its partitions, for a message."""
    tuned = "tall" if plan.config.tall else "tuned"
    kernel = tuned if use_gluon else "plain"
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
) -> list[CompiledKernel]:  # fmt: skip
    """Launch the attention kernel and the merge into `out`, `[rows, heads, v_dim]`.

    It allocates nothing and never synchronises. The arguments must have been validated.

    `schedule` must hold the schedule of `params.indptr` on `plan.partitions` partitions, and
    if the plan shares prefixes, their table.
    `lse`, contiguous float32 `[rows, heads]`, gets each row's natural log-sum-exp, with its sink.
    It selects other binaries, so a caching `binder` must tell calls with it from those without.
    """
    kernels, merge, merge_arguments, partials, slots = binder(
        _bind, params, out, scratch, plan, use_gluon, compile_only
    )
    # An MLA without RoPE columns reads none, but needs something to point at.
    q_rope, v_or_rope = (
        (params.q_rope, params.v_or_rope) if params.v_or_rope.shape[2] else (params.q, params.k)
    )
    results = params.sinks, strided(out), lse, partials
    arguments = (
        strided(params.q), strided(q_rope), strided(params.k), strided(v_or_rope), slots,
        params.indptr, params.indices, schedule, *results,
        float(params.scale), params.cap, float(params.v_scale), params.live_scales,
        params.window or None,
    )  # fmt: skip
    launched = launch_side_by_side(kernels, arguments, out)
    return [*launched, merge(schedule, params.indptr, *results, *merge_arguments)]


def merge_config(plan: DensePlan) -> MergeConfig:
    if plan.config.tall or (plan.spec.mla and plan.sharing):
        return COARSE
    return MEDIUM if plan.spec.mla and plan.spec.heads >= 16 else FINE


def _bind(
    params: DenseParams, out: Tensor, scratch: Tensor, plan: DensePlan, use_gluon: bool,
    compile_only: bool,
) -> tuple[list[Launcher], Launcher, tuple[int, ...], tuple[Tensor, Tensor], int]:  # fmt: skip
    """Return the kernels, the merge and its last arguments, the partial results, and the slots.

    If steps that share prefixes need another config, both kernels launch and only one finds work.
    """
    tokens, heads, (slots, kv_heads, dim) = params.tokens, params.q.shape[1], params.k.shape
    sharing, shared_rows = plan.sharing, plan.sharing and plan.sharing.scratch_rows

    def attention(config: KernelConfig, partitions: int, steps: str) -> Launcher:
        kernel, constants = _kernel_for(config, plan, use_gluon, steps)
        head_tiles = kv_heads * ceil_div(heads // kv_heads * tokens, constants["BLOCK_H"])
        return Launcher(
            kernel, HEADS=heads, GROUP=heads // kv_heads, TOKENS=tokens,
            DIM=dim, V_OR_ROPE_DIM=params.v_or_rope.shape[2], SCRATCH_ROWS=shared_rows,
            grid=(head_tiles, partitions), num_stages=1, **constants,
            **launch_options(compile_only),
        )  # fmt: skip

    if not sharing:
        kernels = [attention(plan.config, plan.partitions, "unshared")]
    elif plan.config == sharing.config or not use_gluon:
        kernels = [attention(sharing.config, max(plan.partitions, sharing.partitions), "all")]
    else:
        tall = attention(sharing.config, sharing.partitions, "shared")
        kernels = [attention(plan.config, plan.partitions, "unshared"), tall]

    merging = merge_config(plan)
    merger = partial(merge_launcher, out, tokens=tokens, config=merging, compile_only=compile_only)
    partials = partials_in(scratch, (shared_rows or 2 * plan.partitions) * tokens, out)
    if not sharing:
        return kernels, merger(plan.partitions), (params.batch,), partials, slots
    blocks = ceil_div(tokens * out[0].numel(), merging.outputs)
    programs = max(plan.partitions, 1 if INTERPRETED else MERGE_CTAS // blocks)
    merge = merger(programs, kernel=merge_shared, SCRATCH_ROWS=shared_rows)
    return kernels, merge, (params.batch, plan.partitions), partials, slots


def _kernel_for(
    config: KernelConfig, plan: DensePlan, use_gluon: bool, steps: str
) -> tuple[Any, dict[str, Any]]:
    """Return a config's kernel, with its own constants."""
    if not use_gluon:
        tiling = {"BLOCK_H": config.block_h if plan.sharing else 16, "TILE": PORTABLE_TILE}
        return dense_portable, tiling | {"STEPS": steps, "num_warps": 4}
    # Gluon is imported late, so that a change in its API cannot break the portable kernel.
    from .kernels.mma import dense_mma
    from .kernels.tall import dense_tall

    tiling = {"BLOCK_H": config.block_h, "TILE": config.tile, "STAGES": config.stages}
    if not config.tall:
        return dense_mma, tiling | {"num_warps": config.warps}
    tall = {"WGMMA": plan.gpu.architecture == SM90, "SWAPPED": config.swapped, "STEPS": steps}
    return dense_tall, tiling | tall | {"num_warps": config.warps, "maxnreg": config.registers}
