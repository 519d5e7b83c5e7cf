"""Launches sparse decode: the attention kernel, and the schedule and merge that it may need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached
from sglang_wavefill.ops.common.merge import FINE, MEDIUM, merge_launcher
from sglang_wavefill.ops.common.partials import partials_in
from sglang_wavefill.ops.common.triton_utils import LOG2E, launch_options, strided
from sglang_wavefill.ops.sparse.kernels.epilogue import merge_sparse
from sglang_wavefill.ops.sparse.kernels.portable import attend_portable
from sglang_wavefill.ops.sparse.kernels.scheduler import (
    PARTITIONS_OFFSET,
    balance_tiles,
    bounds_offset,
    schedule_size,
)
from sglang_wavefill.planner.plan import MAX_PARTITIONS, STATISTICS_BYTES

from .cache import SparseCache, page_divider
from .config import LaunchConfig
from .v4_layout import DIM

KERNEL_NAMES = ("attend_gluon", "attend_portable", "merge_sparse", "balance_tiles")
# The merge keeps this many splits in flight at once. Each size is a binary of its own.
MERGE_CHUNKS = (4, 8, 32)
PORTABLE_MAX_BLOCK_H = 16  # More would not fit sm120's shared memory.


@dataclass(frozen=True)
class Scratch:
    """The workspace of one sparse launch."""

    partials: Tensor
    """uint8. Each head of each segment leaves a row and its statistics there."""
    schedule: Tensor | None = None
    """int32, for the balanced schedule. `launch_balance` fills it."""
    counters: Tensor | None = None
    """int32 zeros for the fused merge, one for each CTA. They are zeros again afterwards."""


def describe(launch: LaunchConfig, use_gluon: bool) -> str:
    """Name the kernel and its split, for a message."""
    config, split = launch.config, launch.split
    kernel = ("wgmma" if config.wgmma else "tuned") if use_gluon else "plain"
    how = f"{split.parts} balanced parts" if split.parts else f"NSPLIT={split.nsplit}"
    how += " in one launch" if split.one_launch else ""
    return f"the {kernel} kernel at BLOCK_H={config.block_h} {how}"


def partials_for(q: Tensor, launch: LaunchConfig) -> Tensor:
    """Allocate the bytes for one call's partial results."""
    batch, heads, _ = q.shape
    row_bytes = DIM.value * q.element_size() + STATISTICS_BYTES
    size = launch.split.partial_rows(batch) * heads * row_bytes
    return q.new_empty(max(size, 16), dtype=torch.uint8)


def scratch_for(q: Tensor, launch: LaunchConfig) -> Scratch:
    """Allocate just the scratch that one call needs."""
    (batch, heads, _), split = q.shape, launch.split
    counters = split.partial_rows(batch) * heads
    return Scratch(
        partials_for(q, launch),
        q.new_empty(schedule_size(batch), dtype=torch.int32) if split.parts else None,
        q.new_zeros(counters, dtype=torch.int32) if split.one_launch else None,
    )


def suits_gluon_kernel(
    q: Tensor, caches: Sequence[SparseCache], out: Tensor, q_rope: Tensor | None = None
) -> bool:
    """Return whether q is bf16, and every pointer and stride suits 16-byte copies."""
    return q.dtype == torch.bfloat16 and all(
        tensor.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in tensor.stride()[:-1])
        for tensor in (q, q_rope, out, *(cache.pages for cache in caches))
        if tensor is not None
    )


def launch_balance(
    caches: Sequence[SparseCache],
    schedule: Tensor,
    launch: LaunchConfig,
    *,
    compile_only: bool = False,
) -> CompiledKernel:
    """Launch the kernel that writes the balanced schedule of `launch` into `schedule`.

    The schedule then serves that launch on any caches with these lengths and widths.
    """
    batch, split = len(caches[0].lengths), launch.split
    if len(schedule) < schedule_size(batch) or split.parts > MAX_PARTITIONS:
        raise ValueError(f"the table is too small for {split.parts} parts of {batch} requests")
    return balance_tiles.run(
        *_lengths(caches), schedule, schedule[bounds_offset(batch) :], batch, batch.bit_length(),
        split.parts, split.tiles_per_split, TILE=launch.config.tile_keys,
        grid=(1,), num_warps=8, **launch_options(compile_only),
    )  # fmt: skip


def launch_sparse(
    q: Tensor,
    caches: Sequence[SparseCache],
    sinks: Tensor | None,
    out: Tensor,
    scratch: Scratch,
    sm_scale: float,
    launch: LaunchConfig,
    use_gluon: bool,
    *,
    q_rope: Tensor | None = None,
    lse: Tensor | None = None,
    compile_only: bool = False,
    binder: Binder = bind_uncached,
) -> list[CompiledKernel]:
    """Launch the attention kernel, and any merge, into `out`, `[batch, heads, 512]`.

    It allocates nothing and never synchronises. The arguments must have been validated.

    DSA's RoPE columns are the last of `q`, unless they are given apart.
    `lse`, contiguous float32 `[batch, heads]`, gets each row's natural log-sum-exp, with its sink.
    It selects other binaries, so a caching `binder` must tell calls with it from those without.
    """
    (batch, heads, _), layout, split = q.shape, caches[0].stored_as, launch.split
    if layout != "v4" and q_rope is None:
        q_rope = q[..., DIM.value :]
    attend, merge, partials = binder(_bind, out, layout, scratch, launch, use_gluon, compile_only)
    rows = split.partial_rows(batch)
    results = (sinks, out, *out.stride()[:2], lse, heads, *partials, rows)
    window_width, window_lengths, extra_width, _ = lengths = _lengths(caches)
    uniform = (split.whole, split.nsplit, split.tiles_per_split)
    # An int32 pointer that is never read stands in, so that one binary serves every schedule.
    schedule = scratch.schedule if split.parts else window_lengths
    counters = scratch.counters if split.one_launch and rows else window_lengths
    kernel = attend(
        q, *q.stride()[:2], strided(q_rope),
        *_cache_arguments(caches[0], window_width), *_cache_arguments(caches[-1], extra_width),
        *results, schedule, int(split.parts > 0), *uniform,
        counters, int(split.one_launch), sm_scale * LOG2E.value,
    )  # fmt: skip
    if merge is None:
        return [kernel]
    if scratch.schedule is None or not split.parts:
        return [kernel, merge(*lengths, *results, *uniform, launch.config.tile_keys)]
    partitions = scratch.schedule[PARTITIONS_OFFSET.value :]
    bounds = scratch.schedule[bounds_offset(batch) :]
    return [kernel, merge(partitions, bounds, sinks, strided(out), lse, partials, batch)]


def _bind(
    out: Tensor,
    layout: str,
    scratch: Scratch,
    launch: LaunchConfig,
    use_gluon: bool,
    compile_only: bool,
) -> tuple[Launcher, Launcher | None, tuple[Tensor, Tensor]]:
    """Return the launchers of attention and of any merge, and the views of partial results."""
    (batch, heads, _), options = out.shape, launch_options(compile_only)
    config, split = launch.config, launch.split
    if use_gluon:
        # Gluon is imported late, so that a change in its API cannot break the portable kernel.
        from sglang_wavefill.ops.sparse.kernels.attention import attend_gluon

        kernel, block_h = attend_gluon, config.block_h
        constants = {"STAGES": config.stages, "WGMMA": config.wgmma, "num_warps": config.warps}
        constants["maxnreg"] = config.max_registers
    else:
        kernel, block_h = attend_portable, min(config.block_h, PORTABLE_MAX_BLOCK_H)
        constants = {"num_warps": 8}
    rows, requests = split.partial_rows(batch), batch - split.whole
    partitions = split.parts or split.whole + requests * split.nsplit
    head_tiles = math.ceil(heads / block_h)
    counters = 0 if scratch.counters is None else len(scratch.counters)
    if (
        split.parts and scratch.schedule is None
    ) or counters < split.one_launch * rows * head_tiles:
        name = describe(launch, use_gluon)
        raise ValueError(f"scratch lacks the table or the counters for {name}")
    attend = Launcher(
        kernel, LAYOUT=layout, BLOCK_H=block_h, TILE=config.tile_keys,
        grid=(partitions * head_tiles,), num_stages=1, **constants, **options,
    )  # fmt: skip
    if split.one_launch or not rows:
        merge = None
    elif split.parts:
        merge_config = MEDIUM if layout != "v4" and heads >= 16 else FINE
        merge = merge_launcher(out, split.parts, config=merge_config, compile_only=compile_only)
    else:
        chunk = launch.merge_chunk or _fastest_chunk(split.nsplit, requests * heads)
        merge = Launcher(merge_sparse, CHUNK=chunk, grid=(requests, heads), **options)
    return attend, merge, partials_in(scratch.partials, rows, out)


def _fastest_chunk(nsplit: int, ctas: int) -> int:
    """Return the size in `MERGE_CHUNKS` that merges `nsplit` splits fastest on `ctas` CTAs."""
    small, medium, large = MERGE_CHUNKS
    if nsplit <= small:
        return small
    # The large one's registers allow few CTAs to an SM, so it pays only within about one wave.
    return large if nsplit > medium and ctas <= 256 else medium


def _lengths(caches: Sequence[SparseCache]) -> tuple[int, Tensor, int, Tensor]:
    """Return both caches' widths and lengths. A missing second is the first, with no width."""
    window, extra = caches[0], caches[-1]
    return window.width, window.lengths, extra.width if len(caches) == 2 else 0, extra.lengths


def _cache_arguments(cache: SparseCache, width: int) -> tuple[Tensor | int, ...]:
    pool = (cache.pages, cache.pages.stride(0), cache.slots, cache.page_size)
    lists = (cache.indices, cache.indices.stride(0), width, cache.lengths)
    return (*pool, *page_divider(cache.page_size), *lists)
