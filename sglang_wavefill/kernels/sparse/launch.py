"""Launches sparse decode: the attention kernel, then the merge if requests may be split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from ..primitives import LOG2E, launch_options
from .cache import SparseCache
from .merge import merge_sparse
from .plain import attend_plain
from .v4_layout import DIM, page_divider

KERNEL_NAMES = ("attend_tuned", "attend_plain", "merge_sparse")
# Splits that the merge keeps in flight at once. Each size is a binary of its own.
MERGE_CHUNKS = (4, 8, 32)
PLAIN_MOST_BLOCK_H = 16  # More would not fit sm120's shared memory.


@dataclass(frozen=True)
class Launch:
    """Everything about a launch that is settled before its tensors are known."""

    tuned: bool
    block_h: int
    nsplit: int
    tiles_per_split: int = 1
    merge_chunk: int | None = None
    """Any of `MERGE_CHUNKS` is right. `None` takes the fastest."""

    def __str__(self) -> str:
        kernel = "tuned" if self.tuned else "plain"
        return f"the {kernel} kernel at BLOCK_H={self.block_h} NSPLIT={self.nsplit}"


def suits_tuned_kernel(q: Tensor, caches: Sequence[SparseCache], out: Tensor) -> bool:
    """It takes bf16 and moves 16 bytes at a time."""
    return q.dtype == torch.bfloat16 and all(
        tensor.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in tensor.stride()[:-1])
        for tensor in (q, out, *(cache.pages for cache in caches))
    )


def launch_sparse(
    q: Tensor,
    caches: Sequence[SparseCache],
    sinks: Tensor | None,
    out: Tensor,
    scratch: Tensor,
    sm_scale: float,
    launch: Launch,
    *,
    compile_only: bool = False,
) -> list[CompiledKernel]:
    """Allocates nothing and never synchronises. The arguments must have been validated.

    `scratch` is float32. Each head of each split leaves a normalised row and its log-sum-exp there.
    """
    batch, heads, _ = q.shape
    window, extra = caches[0], caches[-1]
    extra_width = extra.width if len(caches) == 2 else 0
    pieces = batch * heads * launch.nsplit if launch.nsplit > 1 else 0
    if len(scratch) < pieces * (DIM.value + 1):
        raise ValueError(f"scratch is too small for {launch.nsplit} splits of {batch} requests")
    results = (sinks, out, *out.stride()[:2], scratch, scratch[pieces * DIM.value :])
    schedule = (heads, launch.nsplit, launch.tiles_per_split)
    options = launch_options(compile_only)

    if launch.tuned:
        from .tuned.attend import attend_tuned  # Late: Gluon's API moves, and plain must not care.

        attend, block_h, warps = attend_tuned, launch.block_h, max(launch.block_h // 4, 4)
    else:
        attend, block_h, warps = attend_plain, min(launch.block_h, PLAIN_MOST_BLOCK_H), 8
    kernels = [
        attend.run(
            q, *q.stride()[:2],
            *_cache_arguments(window, window.width), *_cache_arguments(extra, extra_width),
            *results, *schedule, sm_scale * LOG2E.value,
            grid=(batch * math.ceil(heads / block_h), launch.nsplit),
            BLOCK_H=block_h, num_warps=warps, num_stages=1, **options,
        )
    ]  # fmt: skip
    if launch.nsplit > 1:
        chunk = launch.merge_chunk or _fastest_chunk(launch.nsplit, batch * heads)
        kernels.append(
            merge_sparse.run(
                window.width, window.lengths, extra_width, extra.lengths, *results, *schedule,
                grid=(batch, heads), CHUNK=chunk, **options,
            )
        )  # fmt: skip
    return kernels


def _fastest_chunk(nsplit: int, ctas: int) -> int:
    small, medium, large = MERGE_CHUNKS
    if nsplit <= small:
        return small
    # The large one's registers allow two CTAs to an SM, so it pays only within about one wave.
    return large if nsplit > medium and ctas <= 256 else medium


def _cache_arguments(cache: SparseCache, width: int) -> tuple[Tensor | int, ...]:
    pool = (cache.pages, cache.pages.stride(0), cache.slots, cache.page_size)
    lists = (cache.indices, cache.indices.stride(0), width, cache.lengths)
    return (*pool, *page_divider(cache.page_size), *lists)
