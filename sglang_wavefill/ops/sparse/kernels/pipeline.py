"""The shared memory through which the producer warps pass tiles and queries to the consumers.

The consumers load nothing else as they go, since it would queue behind the copies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.barriers import Barriers, allocate_barriers
from sglang_wavefill.ops.common.gluon_utils import FLAT
from sglang_wavefill.ops.sparse import config
from sglang_wavefill.ops.sparse.dsa_layout import SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FOOTER_BYTES, ROPE_DIM

COPY_WARPS = gl.constexpr(config.COPY_WARPS)
ROWS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
# `wgmma` reads rows of 64 values or more in the first layout, and rows of 32 in the second.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
HALF_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(64, 16))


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
        allocate_barriers(STAGES),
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
    return QueryBuffer(queries, rope, keys, allocate_barriers(1))
