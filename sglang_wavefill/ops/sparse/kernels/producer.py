"""The producer warps, which stream a partition's rows from the paged caches into the pipeline.

They run ahead of the arithmetic, from one request into the next, so the copies never pause. Rows
are looked up a block at a time, one to a thread. A load queues behind the copies that went before
it, so each block's slots are asked for a whole block early.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_wavefill.ops.common.barriers import (
    PipelineState,
    initial_state,
    producer_acquire,
    producer_commit,
)
from sglang_wavefill.ops.common.gluon_utils import FLAT, copy_async, prevent_hoisting, reinterpret
from sglang_wavefill.ops.common.triton_utils import row_starts
from sglang_wavefill.ops.sparse.cache import locate
from sglang_wavefill.ops.sparse.dsa_layout import SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FP8_DIM, ROPE_DIM

from .pipeline import COPY_WARPS, Pipeline, QueryBuffer
from .scheduler import Cursor, advance, row_pools, segment_tiles, tile_entries, window_rows

BLOCK = gl.constexpr(32 * COPY_WARPS.value)
LOOKUP = gl.constexpr(gl.BlockedLayout([1], [32], [COPY_WARPS], [0]))
# Eight threads share a row, and one takes its scales.
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [COPY_WARPS, 1], [1, 0]))


@gluon.jit
def gather_partition(
    pipeline: Pipeline, q_buffer: QueryBuffer, at: Cursor, lists: gl.tuple, pools: gl.tuple,
    q: gl.tuple, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    """Copy every tile from the cursor `at` to the partition's end, and each request's queries."""
    TILE: gl.constexpr = pipeline.has_key.shape[1]
    TILES: gl.constexpr = BLOCK // TILE
    row_addresses = gl.allocate_shared_memory(gl.int64, [TILES, TILE], FLAT)
    footer_addresses = gl.allocate_shared_memory(gl.int64, [TILES, TILE], FLAT)
    lanes, pipeline_state = gl.arange(0, BLOCK, LOOKUP), initial_state()
    entries, listed = tile_entries(at, lists, lanes, TILE)
    slots = gl.load(entries, listed, -1)
    q_state, first_request = _send_queries(q_buffer, initial_state(), at, q), at.request
    while at.left > 0:
        block, tiles = at, gl.minimum(segment_tiles(at, TILE), TILES)
        pool = row_pools(lanes < window_rows(at, TILE), pools)
        rows, footers, has_key = locate(slots, pool, LAYOUT)
        _store_addresses(row_addresses, rows, has_key)
        _store_addresses(footer_addresses, footers, has_key)
        at = advance(at, tiles, lists, TILE)
        entries, listed = tile_entries(at, lists, lanes, TILE)
        slots = gl.load(entries, listed, -1)

        for tile in range(tiles):
            addresses = row_addresses.index(tile), footer_addresses.index(tile)
            pipeline_state = _send_tile(pipeline, pipeline_state, *addresses, LAYOUT)
            # Queries follow their first tile, since the previous request's may still be in use.
            if (block.tile + tile == 0) & (block.request != first_request):
                q_state = _send_queries(q_buffer, q_state, block, q)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _store_addresses(to: gl.shared_memory_descriptor, found: gl.tensor, has_key: gl.tensor) -> None:
    """Store a block's row addresses, with 0 for a row without a key, which is then zero-filled."""
    reinterpret(to, gl.int64, [BLOCK], FLAT).store(gl.where(has_key, found.to(gl.int64), 0))


@gluon.jit
def _send_tile(
    pipeline: Pipeline, state: PipelineState,
    row_addresses: gl.shared_memory_descriptor, footer_addresses: gl.shared_memory_descriptor,
    LAYOUT: gl.constexpr,
) -> PipelineState:  # fmt: skip
    """Start to copy one tile into the next stage, and return the next state."""
    WORDS: gl.constexpr = FP8_DIM // 2 if LAYOUT == "v4" else pipeline.words.shape[2]
    ROPE_AT: gl.constexpr = WORDS + 2 * SCALES if LAYOUT == "dsa" else WORDS
    COUNT: gl.constexpr = pipeline.scales.shape[2]
    FOOTER_BYTES: gl.constexpr = COUNT * pipeline.scales.dtype.primitive_bitwidth // 8
    FOOTERS: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [COPY_WARPS, 1], [1, 0])
    COLUMN: gl.constexpr = gl.SliceLayout(0, ROWS)
    rows = row_addresses.load(gl.SliceLayout(1, ROWS))[:, None]
    footers = footer_addresses.load(gl.SliceLayout(1, FOOTERS))
    producer_acquire(pipeline.barriers, state)

    starts = gl.multiple_of(rows.to(gl.pointer_type(gl.int16)), [16, 16])
    words = gl.arange(0, pipeline.words.shape[2], COLUMN)[None, :]
    wanted = (rows != 0) & (words < WORDS)
    copy_async(pipeline.words.index(state.stage), starts + words, wanted, cache_modifier=".cg")
    rope = starts.to(gl.pointer_type(gl.bfloat16)) + ROPE_AT
    rope += gl.arange(0, ROPE_DIM, COLUMN)[None, :]
    copy_async(pipeline.rope.index(state.stage), rope, rows != 0, cache_modifier=".cg")
    if LAYOUT != "dsa_bf16":
        scales = footers[:, None].to(gl.pointer_type(pipeline.scales.dtype))
        scales = gl.multiple_of(scales, [FOOTER_BYTES, FOOTER_BYTES])
        scales += gl.arange(0, COUNT, gl.SliceLayout(0, FOOTERS))[None, :]
        copy_async(pipeline.scales.index(state.stage), scales, footers[:, None] != 0)
    pipeline.has_key.index(state.stage).store((footers != 0).to(gl.int32))
    return producer_commit(pipeline.barriers, state)


@gluon.jit
def _send_queries(
    q_buffer: QueryBuffer, state: PipelineState, at: Cursor, q: gl.tuple
) -> PipelineState:
    """Start to copy a request's queries and its count of keys, and return the next state."""
    base, stride_request, stride_head, q_rope, first_head, live_heads = q
    HEADS: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [COPY_WARPS, 1], [1, 0])
    head = (
        prevent_hoisting(0)
        + gl.arange(0, q_buffer.queries.shape[0], gl.SliceLayout(1, HEADS))[:, None]
    )
    rows = base + at.request.to(gl.int64) * stride_request + head * stride_head
    source = gl.multiple_of(rows, [16, 16]) + gl.arange(0, DIM, gl.SliceLayout(0, HEADS))[None, :]
    producer_acquire(q_buffer.barriers, state)
    q_buffer.keys.store(gl.full([1], at.keys, gl.int32, LOOKUP))
    copy_async(q_buffer.queries, source, head < live_heads, cache_modifier=".cg")
    if q_rope is not None:
        _copy_rope_queries(
            q_buffer, row_starts(q_rope, at.request, first_head), q_rope[2], live_heads
        )
    return producer_commit(q_buffer.barriers, state)


@gluon.jit
def _copy_rope_queries(
    q_buffer: QueryBuffer, first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor
) -> None:
    BLOCK_H: gl.constexpr = q_buffer.queries.shape[0]
    WIDTH: gl.constexpr = q_buffer.rope_queries.shape[1]
    SLICES: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // WIDTH, WIDTH // 8], [COPY_WARPS, 1], [1, 0]
    )
    row = (
        prevent_hoisting(0)
        + gl.arange(0, q_buffer.rope_queries.shape[0], gl.SliceLayout(1, SLICES))[:, None]
    )
    starts = first_head + (row % BLOCK_H * stride_head + row // BLOCK_H * WIDTH)
    source = (
        gl.multiple_of(starts, [16, 16]) + gl.arange(0, WIDTH, gl.SliceLayout(0, SLICES))[None, :]
    )
    copy_async(q_buffer.rope_queries, source, row % BLOCK_H < live_heads, cache_modifier=".cg")
