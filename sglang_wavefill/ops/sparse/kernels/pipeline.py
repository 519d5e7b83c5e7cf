"""The shared memory through which the producer warps pass tiles and queries to the consumers.

The consumers load nothing else as they go, since it would queue behind the copies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier

from sglang_wavefill.ops.common.gluon_utils import FLAT
from sglang_wavefill.ops.sparse import config
from sglang_wavefill.ops.sparse.dsa_layout import SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FOOTER_BYTES, ROPE_DIM

COPY_WARPS = gl.constexpr(config.COPY_WARPS)
ROWS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
# `wgmma` reads rows of 64 values or more in the first layout, and rows of 32 in the second.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
HALF_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(64, 16))


class Barriers(NamedTuple):
    """The two mbarriers of each stage of a buffer."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class PipelineState(NamedTuple):
    """A warp's position in a buffer of stages."""

    stage: gl.tensor
    phase: gl.tensor
    """0 or 1. It flips each time that `stage` wraps around."""


class Pipeline(NamedTuple):
    """The stages of tiles, whose rows stay packed. Each buffer is `[stage, row, ...]`."""

    words: gl.shared_memory_descriptor
    """Each is a pair of FP8 values, or one bf16 value."""
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    """V4's exponents, or DSA's factors."""
    has_key: gl.shared_memory_descriptor
    barriers: Barriers


class QueryBuffer(NamedTuple):
    """A single stage that holds the queries of each segment in turn."""

    queries: gl.shared_memory_descriptor
    rope_queries: gl.shared_memory_descriptor
    """DSA's alone: `[slice of the dimensions and head, dim]`."""
    keys: gl.shared_memory_descriptor
    """`[1]`: the number of keys in the request."""
    barriers: Barriers


@gluon.jit
def allocate_pipeline(STAGES: gl.constexpr, TILE: gl.constexpr, LAYOUT: gl.constexpr) -> Pipeline:
    WORDS: gl.constexpr = DIM if LAYOUT == "dsa_bf16" else DIM // 2
    SCALE: gl.constexpr = gl.uint8 if LAYOUT == "v4" else gl.float32
    COUNT: gl.constexpr = FOOTER_BYTES if LAYOUT == "v4" else SCALES
    FOOTERS: gl.constexpr = gl.SwizzledSharedLayout(COUNT, 1, 1, [1, 0])
    return Pipeline(
        gl.allocate_shared_memory(gl.int16, [STAGES, TILE, WORDS], ROWS),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, ROPE_DIM], ROWS),
        gl.allocate_shared_memory(SCALE, [STAGES, TILE, COUNT], FOOTERS),
        gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT),
        _allocate_barriers(STAGES),
    )


@gluon.jit
def allocate_query_buffer(
    BLOCK_H: gl.constexpr, WGMMA: gl.constexpr, LAYOUT: gl.constexpr
) -> QueryBuffer:
    queries = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, DIM], SWIZZLED if WGMMA else ROWS)
    if LAYOUT == "v4":
        rope = queries  # V4 never reads this.
    elif WGMMA:
        rope = gl.allocate_shared_memory(gl.bfloat16, [2 * BLOCK_H, ROPE_DIM // 2], HALF_SWIZZLED)
    else:
        rope = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, ROPE_DIM], ROWS)
    keys = gl.allocate_shared_memory(gl.int32, [1], FLAT)
    return QueryBuffer(queries, rope, keys, _allocate_barriers(1))


@gluon.jit
def _allocate_barriers(STAGES: gl.constexpr) -> Barriers:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    return Barriers(full, empty)


@gluon.jit
def initial_state() -> PipelineState:
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def producer_acquire(barriers: Barriers, state: PipelineState) -> None:
    """Wait until the consumers have released the stage."""
    mbarrier.wait(barriers.empty.index(state.stage), state.phase ^ 1)


@gluon.jit
def producer_commit(barriers: Barriers, state: PipelineState) -> PipelineState:
    """Mark the stage full once each producer thread's copies land, and return the next state."""
    async_copy.mbarrier_arrive(barriers.full.index(state.stage))
    mbarrier.arrive(barriers.full.index(state.stage))
    return _next_state(barriers, state)


@gluon.jit
def consumer_wait(barriers: Barriers, state: PipelineState) -> None:
    """Wait until the stage is full."""
    mbarrier.wait(barriers.full.index(state.stage), state.phase)


@gluon.jit
def consumer_release(barriers: Barriers, state: PipelineState) -> PipelineState:
    """Mark the stage empty, and return the next state.

    One thread does so for all: the compiler puts a barrier among the consumer warps before this.
    """
    mbarrier.arrive(barriers.empty.index(state.stage))
    return _next_state(barriers, state)


@gluon.jit
def _next_state(barriers: Barriers, state: PipelineState) -> PipelineState:
    wraps = state.stage == barriers.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(gl.int32))
