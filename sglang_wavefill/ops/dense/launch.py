"""Launches one layer of dense decode on a schedule: the attention kernel, then the merge."""

import math
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached
from sglang_wavefill.ops.common.merge import COARSE, FINE, MEDIUM, MergeConfig, merge_launcher
from sglang_wavefill.ops.common.partials import partials_in
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options, strided
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.planner.plan import MAX_PARTITIONS

from .config import KernelConfig
from .kernels.portable import dense_portable
from .params import DenseParams
from .plan import DensePlan
from .sharing.launch import KERNEL_NAMES as SHARING_KERNELS
from .sharing.merge import merge_shared

KERNEL_NAMES = ("dense_mma", "dense_wgmma", "dense_tall", "dense_portable", *SHARING_KERNELS)
# With more, the merge's idle CTAs slow a step that shares nothing. With fewer, they take turns.
MERGE_CTAS = 2_048
# The interpreter's time grows with the count of tiles, and a GPU's shared memory with their keys.
PORTABLE_TILE = 128 if INTERPRETED else 16


def describe(plan: DensePlan, use_gluon: bool) -> str:
    """Name the kernel and its partitions, for a message."""
    tuned = "tall" if plan.config.tall else "wide" if plan.config.wide else "tuned"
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
    kernels, merge, partials, slots = binder(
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
    launched = [kernel.launch(*arguments, *kernel.last_arguments) for kernel in kernels]
    return [*launched, merge.launch(schedule, params.indptr, *results, *merge.last_arguments)]


def merge_config(plan: DensePlan) -> MergeConfig:
    if not plan.config.narrow:
        return COARSE
    return MEDIUM if plan.spec.mla and plan.spec.fp8 and plan.spec.heads >= 16 else FINE


class _Bound(NamedTuple):
    launch: Launcher
    last_arguments: tuple[object, ...]


def _bind(
    params: DenseParams, out: Tensor, scratch: Tensor, plan: DensePlan, use_gluon: bool,
    compile_only: bool,
) -> tuple[list[_Bound], _Bound, tuple[Tensor, Tensor], int]:  # fmt: skip
    """Return the attention kernels, the merge, the views of partial results, and the cache's slots.

    If steps may share, a narrow kernel is followed by the tall one. Only one of them finds work.
    """
    sharing, tokens = plan.sharing, params.tokens
    shared_rows = sharing.scratch_rows if sharing else 0
    statistics = partials_in(scratch, shared_rows * tokens, out)[1] if sharing else None

    def attention(config: KernelConfig, partitions: int, follows: bool) -> _Bound:
        heads, (_, kv_heads, dim) = params.q.shape[1], params.k.shape
        kernel, block_h, constants = _kernel_for(config, plan, use_gluon)
        last_arguments: tuple[object, ...] = ()
        if "FOLLOWS" in kernel.arg_names:
            last_arguments = (statistics if config.tall else None,)
            constants |= {"SHARED_ROWS": shared_rows * config.tall, "FOLLOWS": follows}
        launch = Launcher(
            kernel, HEADS=heads, GROUP=heads // kv_heads, TOKENS=tokens,
            DIM=dim, V_OR_ROPE_DIM=params.v_or_rope.shape[2], BLOCK_H=block_h,
            grid=(kv_heads * math.ceil(heads // kv_heads * tokens / block_h), partitions),
            num_stages=1, **constants, **launch_options(compile_only),
        )  # fmt: skip
        return _Bound(launch, last_arguments)

    kernels = [attention(plan.config, plan.partitions, follows=False)]
    if sharing and not plan.config.tall:
        kernels.append(attention(sharing.config, sharing.partitions, follows=True))
    merging = merge_config(plan)
    merger = partial(merge_launcher, out, tokens=tokens, config=merging, compile_only=compile_only)
    if sharing:
        blocks = math.ceil(tokens * out[0].numel() / merging.outputs)
        programs = plan.partitions if INTERPRETED else max(MERGE_CTAS // blocks, MAX_PARTITIONS)
        launch = merger(programs, kernel=merge_shared, SHARED_ROWS=shared_rows)
        merge = _Bound(launch, (params.batch, statistics, plan.partitions))
    else:
        merge = _Bound(merger(plan.partitions), (params.batch,))
    return kernels, merge, partials_in(scratch, 2 * plan.partitions * tokens, out), len(params.k)


def _kernel_for(
    config: KernelConfig, plan: DensePlan, use_gluon: bool
) -> tuple[Any, int, dict[str, Any]]:
    """Return a config's kernel, with its queries to a head tile and its own constants."""
    if not use_gluon:
        block_h = config.block_h if config.tall and plan.sharing else 16
        return dense_portable, block_h, {"TILE": PORTABLE_TILE, "num_warps": 4}
    # Gluon is imported late, so that a change in its API cannot break the portable kernel.
    from .kernels.mma import dense_mma
    from .kernels.tall import dense_tall
    from .kernels.wgmma import dense_wgmma

    constants = {"TILE": config.tile, "STAGES": config.stages, "num_warps": config.warps}
    if config.tall:
        constants |= {"WGMMA": plan.gpu.architecture == SM90, "maxnreg": config.registers}
        return dense_tall, config.block_h, constants
    return dense_wgmma if config.wide else dense_mma, config.block_h, constants
